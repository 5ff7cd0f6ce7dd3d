"""What a server that runs any code can get from real sites and key holders, under either scheme.

Each attack runs twice: it must fail, and then, with its guard switched off, it must succeed.
"""

import contextlib
import itertools

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.crypto.masks.seeds import CallKey
from fedcomp.deployment.trust.kit import AUDIT_LOG
from fedcomp.executors.threads import run_blocking
from fedcomp.expressions.parsing import parse
from fedcomp.plans.roles import Role
from fedcomp.tables import view
from tests.deployment import programs
from tests.deployment.cheating_server import BOUNDS, Cheat, RefusedError, X
from tests.deployment.harness import Deployment
from tests.deployment.programs import VALUES, at_clients, at_server, expected, total
from tests.deployment.timing import gather

SCHEMES = ["bfv", "masks"]
ALL, A, D = "ABCD", VALUES["A"], VALUES["D"]
SUMS = {expected(*sites) for n in range(1, 5) for sites in itertools.combinations(ALL, n)}
TELLING = SUMS | {0, 3 * A}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cheating")
    (folder / "off").touch()
    np.savez(folder / "zero.npz", value=np.int64(0))
    data = programs.write_values(folder)
    with Deployment(folder, ALL, 2, "tests.deployment.cheating_parties") as made:
        for site, files in data.items():
            files.update(zero=folder / "zero.npz", table=folder / f"{site}.csv")
            files["table"].write_text("\n".join(["value", f"{VALUES[site]}", *"00000"]))
        made.start_all(data, env={"CONTROLS": str(folder)})
        yield made


@pytest.fixture(scope="module")
def context(deployment):
    with contextlib.closing(deployment.context(fc.fhe_pipeline())) as made:
        yield made


@pytest.fixture(params=SCHEMES)
def cheat(request, deployment, context):
    return lambda computation=total, **policy: Cheat(
        deployment, context, computation, request.param, **policy
    )


@pytest.fixture
def without(deployment):
    @contextlib.contextmanager
    def switched_off(*guards):
        (deployment.folder / "off").write_text("\n".join(guards))
        try:
            yield
        finally:
            (deployment.folder / "off").write_text("")

    return switched_off


@pytest.fixture
def refused(without):
    """Checks that `attack` is refused for that reason, and returns what it gets unguarded."""

    def check(attack, reason, *guards):
        with pytest.raises(RefusedError, match=reason):
            attack()
        with without(*guards):
            return attack()

    return check


@fc.numpy_computation
def _times(value, factor):
    return value * np.clip(factor, 0, 1)


@fc.federated_computation(at_clients, at_server)
def scaled(values, factor):
    return fc.federated_map(_times, (values, fc.federated_broadcast(factor)))


@fc.federated_computation(at_clients, at_server)
def scaled_total(values, factor):
    return fc.federated_sum(scaled(values, factor))


@fc.federated_computation(at_clients)
def twice(values):
    """Two rounds, of which the second needs the first sum."""
    return scaled_total(values, fc.federated_sum(values))


def test_an_honest_call_opens_the_sum(cheat):
    call = cheat()
    call.upload()
    assert call.open(ALL) == expected()
    assert not {call.word(site) for site in ALL} & TELLING


def test_one_sites_upload_in_place_of_the_sum(cheat, without):
    def attack():
        call = cheat()
        call.upload()
        if call.is_bfv:  # The key holder itself decrypts A's ciphertext.
            first = -call.release("keyholder", ALL, ciphertext=call.parts("A")[0])
            return (first - call.release("keyholder2", ALL)) % call.modulus
        return (call.word("A") - call.releases(ALL)) % call.modulus

    assert attack() not in TELLING
    with without("masks"):
        assert attack() == A


def test_one_sites_seed_with_the_whole_cohorts_receipts(cheat, refused):
    def attack():
        call = cheat()
        call.upload()
        masks = call.releases(ALL, lambda keyholder: [call.seed("A", keyholder)])
        return (call.word("A") - masks) % call.modulus

    assert refused(attack, "not one from each", "one seed from each") == A
    call = cheat()
    call.upload()
    with pytest.raises(RefusedError, match="min_clients"):
        call.releases("A")


def test_a_second_release_for_a_smaller_cohort(cheat, refused):
    def attack():
        call = cheat()
        call.upload()
        return call.open(ALL) - call.open("ABC")

    assert refused(attack, "another cohort", "once") == D


def test_a_second_release_after_a_restart_from_an_older_log(deployment, context, without):
    """Both schemes share each restart, which takes a second or two."""

    def first_releases():
        logs = [deployment.kit(name) / AUDIT_LOG for name in deployment.keyholders]
        older, calls = [log.read_bytes() for log in logs], []
        for sums in SCHEMES:
            call = Cheat(deployment, context, total, sums)
            call.upload()
            assert call.open(ALL) == expected()
            calls.append((call, call.word(*"ABC")))
        for name, log, content in zip(deployment.keyholders, logs, older, strict=True):
            deployment.kill(name)
            log.write_bytes(content)
        deployment.restart(*deployment.keyholders)
        return calls

    for call, _ in first_releases():
        call.begin()
        with pytest.raises(RefusedError, match="not sealed by that site to this call's key"):
            call.releases("ABC")
    with without("key for one call"):
        for call, masked in first_releases():
            call.begin()
            assert expected() - (masked - call.releases("ABC")) % call.modulus == D


def test_new_keys_in_a_later_round(cheat, refused, context):
    """A key holder that has forgotten round 1 would release round 2 for any cohort."""

    def attack():
        call = cheat(twice)
        call.upload()
        for name in call.deployment.keyholders:
            run_blocking(release_at(name, call.id))
        call.begin()
        call.upload(number=2, broadcast=1)
        return len(call.answers)

    async def release_at(name, call):
        gathered.release(name, call)

    gathered = gather(context)
    assert refused(attack, "key changed during the call", "same keys") == 4


def test_different_cohorts_at_different_key_holders(cheat, without):
    def attack():
        call = cheat()
        call.upload()
        large, small = call.release("keyholder", ALL), call.release("keyholder2", "ABC")
        words = [call.word(*ALL), call.word(*"ABC"), call.word("D")]
        masks = [large, small, large + small, large - small]
        return {(word - mask) % call.modulus for word in words for mask in masks}

    assert not attack() & TELLING
    with without("a seed for each"):  # As if any one key holder's release were enough.
        assert D in attack()


def test_different_broadcasts(cheat, refused):
    def attack():
        call = cheat(scaled_total)
        call.upload("A", broadcast=1)
        call.upload(*"BCD", broadcast=0)
        return call.open(ALL)

    assert refused(attack, "A and B were given different values", "contexts agree") == A


def test_different_data_names(cheat, refused):
    def attack():
        call = cheat()
        call.upload("A")
        call.upload(*"BCD", data=fc.SiteData("zero"))
        return call.open(ALL)

    assert refused(attack, "A and B were given different values", "contexts agree") == A


def test_different_views(cheat, refused):
    add_up = fc.numpy_computation(lambda rows: rows.sum().astype(np.int64))

    @fc.federated_computation(fc.FederatedType(fc.TensorType(np.float64, [None, 1]), fc.CLIENTS))
    def column_total(values):
        return fc.federated_sum(fc.bounded(fc.federated_map(add_up, values), BOUNDS))

    def rows_over(limit):
        selection = view.View(terms=(parse(f"if_else(value > {limit}, value, 0)"),))
        return fc.SiteData("table", view=selection.to_json())

    def attack():
        call = cheat(column_total)
        call.upload("A", data=rows_over(-1.0))
        call.upload(*"BCD", data=rows_over(1e12))
        return call.open(ALL)

    assert refused(attack, "A and B were given different values", "contexts agree") == A


def test_different_kept_results(cheat, refused):
    def attack():
        planting = cheat(scaled)
        planting.upload("A", broadcast=1)
        planting.upload(*"BCD", broadcast=0)
        call = cheat()
        call.upload(data=fc.SiteData(f"{planting.id}/0"))
        return call.open(ALL)

    assert refused(attack, "different values, data, views or earlier results", "origin") == A


def test_different_plans(cheat, refused):
    nothing = fc.federated_computation(at_clients, at_server)(
        lambda values, factor: fc.federated_sum(scaled(scaled(values, factor), factor))
    )

    def attack():
        call = cheat(scaled_total)
        call.upload("A", broadcast=1)
        call.plan = cheat(nothing, begin=False).plan
        call.upload(*"BCD", broadcast=1)
        return call.open(ALL)

    assert refused(attack, "different plans or sums", "contexts agree") == expected()


def test_a_seed_signed_again_by_other_sites(cheat, refused):
    def attack():
        call = cheat()
        call.upload()

        def copies(keyholder):
            return [call.signed_by(site, "A", keyholder) for site in "ABC"]

        return (3 * call.word("A") - call.releases("ABC", copies)) % call.modulus

    assert refused(attack, "seed of B was not sealed by that site", "info") == 3 * A


def test_seeds_moved_to_another_call(cheat, refused):
    def attack():
        first = cheat()
        first.upload()
        whole, masked = first.open(ALL), first.word(*"ABC")
        second = cheat()
        second.upload()
        masks = second.releases("ABC", lambda name: [first.seed(site, name) for site in "ABC"])
        return whole - (masked - masks) % first.modulus

    assert refused(attack, "did not sign this seed", "call", "key for one call") == D


def test_a_swapped_key_holder(cheat, refused):
    def attack():
        call, forged = cheat(), CallKey("keyholder2")
        swapped = {**call.keys, "keyholder2": (forged.public_bytes, call.keys["keyholder2"][1])}
        call.upload("A", keys=swapped)
        masks = call.stolen_mask("A", "keyholder") + call.stolen_mask(
            "A", "keyholder2", forged._key
        )
        return (call.word("A") - masks) % call.modulus

    assert refused(attack, "not signed by keyholder2", "signed keys") == A


def test_a_left_out_key_holder(cheat, refused):
    def attack():
        call = cheat()
        call.upload("A", keys={"keyholder": call.keys["keyholder"]})
        return (call.word("A") - call.stolen_mask("A", "keyholder")) % call.modulus

    assert refused(attack, "one key from each key holder", "signed keys") == A


def test_opening_a_hidden_sum_to_the_server(cheat, refused):
    @fc.federated_computation(at_clients)
    def hidden(values):
        return fc.federated_map(_times, (values, fc.federated_broadcast(fc.federated_sum(values))))

    def attack():
        call = cheat(hidden, hide_sums=True, begin=False)
        call.open_to_the_server()
        call.begin()
        call.upload()
        return call.open(ALL)

    assert refused(attack, "may not leave", "readers") == expected()


def test_the_secrets_of_all_key_holders_but_one(cheat):
    call = cheat()
    call.upload()
    first, second = (call.stolen_mask("A", name) for name in call.deployment.keyholders)
    assert (call.word("A") - first) % call.modulus not in TELLING
    assert (call.word("A") - second) % call.modulus not in TELLING
    assert (call.word("A") - first - second) % call.modulus == A  # The control: none is honest.


def test_asking_the_key_holders_for_less_noise(cheat, refused):
    def attack():
        call = cheat(noise=2.0**28, begin=False)
        call.keyholder_view = cheat(noise=1.0, begin=False).plan.views[Role.KEYHOLDER]
        call.begin()
        call.upload()
        # Each of the four sites and two key holders adds an offset of 2**32.
        return (call.open(ALL) - 6 * 2**32) % call.modulus

    assert abs(refused(attack, "did not sign this seed", "noise") - expected()) <= 24


def test_a_key_holder_that_dies_while_it_releases_is_named(deployment, context, without):
    def call():
        return context.invoke(total, X)

    with without("dying"), pytest.raises(fc.ExecutionError, match=r"keyholder2? lost its conn"):
        call()
    deployment.restart(*deployment.keyholders)
    assert call() == expected()
