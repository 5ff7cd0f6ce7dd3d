import json
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.learning import SGD, NPModelLocator, fit, load_checkpoint, plot_metrics, read_metrics
from tests.learning.support import FIXED_BOUNDS, assert_same, client_data, encrypted, linear, run
from tests.processes import run_python

FIXTURE = Path(__file__).with_name("checkpoint-v1.npz")

KILLED_RUN = """
import os, signal, sys
import numpy as np
from fedcomp.learning import fit
from tests.learning.support import client_data
from tests.learning.test_loop import process

def die_in_fourth_checkpoint(file, array, save=np.save, **options):
    save(file, array, **options)
    names = os.listdir(sys.argv[1] + "/checkpoints")
    if "round-000003.npz" in names and any(name.endswith(".partial") for name in names):
        os.kill(os.getpid(), signal.SIGKILL)

np.save = die_in_fourth_checkpoint
fit(process(), client_data(), 6, directory=sys.argv[1])
"""


def process(**options):
    return linear(optimizer=SGD(0.7, momentum=0.9), local="bias", clients_per_round=3, **options)


def quiet_fit(rounds, directory, **options):
    return fit(process(), client_data(), rounds, directory=directory, progress=False, **options)


def assert_same_state(actual, expected):
    assert_same(actual.variables, expected.variables)
    assert actual.sites.keys() == expected.sites.keys()
    for name, site in expected.sites.items():
        assert_same(actual.sites[name].variables, site.variables)


def test_a_kill_during_a_checkpoint_leaves_the_previous_one_and_resuming_is_exact(tmp_path):
    killed = run_python("-c", KILLED_RUN, tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("checkpoints/.*.partial"))) == 1
    third = load_checkpoint(tmp_path / "checkpoints/round-000003.npz")
    assert_same_state(third, run(process(), client_data(), 3))

    with encrypted():
        state, history = quiet_fit(6, tmp_path)
    unbroken, expected = quiet_fit(6, None)
    assert_same_state(state, unbroken)
    assert [metrics["loss"] for metrics in history] == [metrics["loss"] for metrics in expected]
    assert read_metrics(tmp_path / "metrics.jsonl") == history
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == [f"round-00000{number}.npz" for number in (4, 5, 6)]
    saved = NPModelLocator(tmp_path / "models", "server.npz").locate_model("server")
    assert_same(saved.weights, state.weights)
    assert saved.metadata["round"] == 6


def test_a_version_1_checkpoint_still_resumes():
    state = load_checkpoint(FIXTURE)
    assert state.round == 3
    resumed, unbroken = run(process(), client_data(), 1, state), run(process(), client_data(), 4)
    np.testing.assert_allclose(resumed.weights["kernel"], unbroken.weights["kernel"], atol=1e-5)


def test_given_bounds_repeat_version_1s_run():
    state, expected = run(process(bounds=FIXED_BOUNDS), client_data(), 3), load_checkpoint(FIXTURE)
    for key, array in expected.variables.items():  # Only `train`'s own rounding may differ.
        np.testing.assert_allclose(state.variables[key], array, rtol=1e-6)


def test_each_round_gets_its_own_config_as_plain_values(tmp_path):
    seen = []

    def train(weights, data, config):
        seen.append(config)
        return {"w": weights["w"] + config.get("rate", 0)}, 1

    def schedule(round):
        return {"rate": np.float32(2.0**-round), "name": "é", "epochs": round, "more": (None, True)}

    stepped = fc.learning.federated_averaging(train, {"w": np.zeros(1)})
    with encrypted():
        fit(stepped, [0] * 3, 1, directory=tmp_path, config=schedule, progress=False)
        state, _ = fit(stepped, [0] * 3, 2, directory=tmp_path, config=schedule, progress=False)
        assert seen[-1] == {"rate": 0.25, "name": "é", "epochs": 2, "more": [None, True]}
        state, _ = stepped.next(state, [0] * 3, config={"rate": 4})
        state, _ = stepped.next(state, [0] * 3)
    assert state.weights["w"] == 4.75 and seen[-1] == {}


def test_a_third_parameter_with_a_default_keeps_it_unless_it_is_given_a_config():
    def by_rate(weights, data, rate=2.0):
        return {"w": weights["w"] + rate}, 1

    def by_config(weights, data, config={"rate": 3.0}):  # noqa: B006
        return by_rate(weights, data, config["rate"])

    rated, configured = (
        fc.learning.federated_averaging(f, {"w": 0.0}) for f in (by_rate, by_config)
    )
    assert [run(each, [0], 1).weights["w"] for each in (rated, configured)] == [2, 3]
    assert configured.next(configured.initialize(), [0], config={"rate": 5})[0].weights["w"] == 5
    for each, config, words in [
        (rated, {"rate": 5}, "does not take it"),
        (configured, [5], "is a dict"),
        (configured, {"rate": object()}, r"config\['rate'\] is sent"),
    ]:
        with pytest.raises(fc.TypeMismatchError, match=words):
            each.next(each.initialize(), [0], config=config)


def test_callbacks_see_each_saved_round_and_can_stop_the_run(tmp_path):
    seen = []

    def stop_at_two(state, metrics):
        if metrics["round"] == 2:
            raise fc.learning.StopTraining

    class Note:
        def __call__(self, state, metrics):
            saved = (tmp_path / f"checkpoints/round-00000{state.round}.npz").exists()
            seen.append((state.round, metrics["eval_one"], saved))

        def close(self):
            seen.append("closed")

    options = {"callbacks": [stop_at_two, Note()], "evaluate": lambda state: {"one": 1}}
    state, history = quiet_fit(5, tmp_path, **options)
    assert seen == [(1, 1, True), (2, 1, True), "closed"] and state.round == len(history) == 2
    assert quiet_fit(3, tmp_path, **options)[0].round == 3
    with pytest.raises(fc.TypeMismatchError, match="list of functions"):
        quiet_fit(4, tmp_path, callbacks=[Note])


def test_a_later_version_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "later.npz", "w") as archive:
        archive.writestr("fedcomp.json", json.dumps({"format": "fedcomp checkpoint", "version": 2}))
    with pytest.raises(fc.FormatError, match="version 2.*Upgrade"):
        load_checkpoint(tmp_path / "later.npz")


@pytest.mark.parametrize(
    "change",
    [
        {"round": -1},
        {"round": True},
        {"noisy_rounds": None},
        {"metrics": {"round": 2}},
        {"settings": {}},
        {"lineage": [7]},
        {"sites": {"client0": "3"}},
    ],
)
def test_an_edited_checkpoint_is_refused(tmp_path, change):
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(tmp_path / "odd.npz", "w") as new:
        new.writestr("fedcomp.json", json.dumps(json.loads(old.read("fedcomp.json")) | change))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    with pytest.raises(fc.FormatError, match=f"no valid '{next(iter(change))}'"):
        load_checkpoint(tmp_path / "odd.npz")


def test_damage_is_an_error_or_changes_nothing(tmp_path):
    whole, expected, path = FIXTURE.read_bytes(), load_checkpoint(FIXTURE), tmp_path / "state.npz"
    refused = 0
    for position in range(0, len(whole), 13):
        flipped = whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :]
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            try:
                assert_same_state(load_checkpoint(path), expected)
            except fc.FormatError:
                refused += 1
    assert refused > len(whole) / 13


def test_a_damaged_last_checkpoint_names_the_way_back(tmp_path):
    expected, _ = quiet_fit(3, tmp_path)
    last = tmp_path / "checkpoints/round-000003.npz"
    last.write_bytes(last.read_bytes()[:-40])
    with pytest.raises(fc.FormatError, match="damaged") as caught:
        quiet_fit(3, tmp_path)
    assert "round-000002.npz" in caught.value.__notes__[0]
    last.unlink()
    state, history = quiet_fit(3, tmp_path)
    assert_same_state(state, expected)
    assert [metrics["round"] for metrics in history] == [1, 2, 3]


def test_a_line_cut_short_is_written_again(tmp_path):
    def evaluate(state):
        return {"size": np.abs(state.weights["kernel"]).sum(), "undefined": np.nan}

    _, history = quiet_fit(2, tmp_path, evaluate=evaluate)
    log = tmp_path / "metrics.jsonl"
    whole = log.read_text()
    log.write_text(whole[:-30])
    assert quiet_fit(2, tmp_path, evaluate=evaluate)[1] == history
    assert log.read_text() == whole
    assert history[-1]["eval_size"] > 0 and history[-1]["eval_undefined"] is None


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b"\n\n"])
def test_a_log_that_an_editor_saved_is_read(tmp_path, ending):
    (tmp_path / "log").write_bytes(b'\xef\xbb\xbf{"round": 1}' + ending + b'{"round": 2}')
    assert read_metrics(tmp_path / "log") == [{"round": 1}, {"round": 2}]


def test_a_directory_is_not_overwritten_or_shared(tmp_path):
    def second_run(_):
        with pytest.raises(ValueError, match="Another run"):
            quiet_fit(5, tmp_path)
        return {}

    quiet_fit(2, tmp_path, evaluate=second_run)
    with pytest.raises(ValueError, match="past the 1"):
        quiet_fit(1, tmp_path)
    with pytest.raises(ValueError, match="'bias' was 'float32, local'"):
        fit(linear(), client_data(), 3, directory=tmp_path)
    for path in (tmp_path / "checkpoints").iterdir():
        path.unlink()
    with pytest.raises(ValueError, match="would overwrite"):
        quiet_fit(3, tmp_path)


def test_progress_and_the_learning_curve(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    _, history = fit(linear(), client_data(), 2, directory=tmp_path, plot=True)
    bar = capsys.readouterr().err
    assert "2/2" in bar and "loss=" in bar and "clipped_fraction=0" in bar
    assert (tmp_path / "metrics.png").read_bytes().startswith(b"\x89PNG")
    plot_metrics([{**history[0], r"$\bad$ <b>": 1}], tmp_path / "curve.svg", [r"$\bad$ <b>"])
    assert "<b>" not in (tmp_path / "curve.svg").read_text()
    with pytest.raises(ValueError, match="'los'"):
        plot_metrics(tmp_path / "metrics.jsonl", tmp_path / "curve.svg", ["los"])


def stepping_by(size):
    return lambda weights, data: ({"w": weights["w"] + size * data}, 1)


def backwards(weights, data):
    return {"w": weights["w"] - data}, 1


@pytest.mark.parametrize(
    ("change", "words", "may_go_on"),
    [
        ({"train": backwards}, "the code of `train`", False),
        ({"start": 5.0}, r"the initial weights \(w\)", False),
        ({"train": stepping_by(2)}, "`train.size`", True),
        ({"data": [1.0, 4.0]}, "the data", True),
        ({"optimizer": SGD(0.5)}, "`optimizer`", True),
    ],
)
def test_another_runs_model_is_not_passed_off_as_this_ones(tmp_path, change, words, may_go_on):
    def last_round(rounds, train=None, start=0.0, data=(1.0, 3.0), optimizer=None, **options):
        train = train or stepping_by(1)
        made = fc.learning.federated_averaging(train, {"w": start}, optimizer=optimizer)
        return fit(made, data, rounds, directory=tmp_path, progress=False, **options)[0].round

    assert last_round(2) == last_round(2) == 2
    for rounds in (2,) if may_go_on else (2, 3):
        with pytest.raises(fc.InvalidValueError, match=f"It differs in {words}[.,] "):
            last_round(rounds, **change)
    assert last_round(3, **change, allow_changes=not may_go_on) == last_round(3, **change) == 3


def test_a_directory_from_before_runs_were_described_resumes(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/round-000003.npz").write_bytes(FIXTURE.read_bytes())
    assert quiet_fit(4, tmp_path)[0].round == 4


def test_a_buffer_may_become_frozen_but_not_the_reverse():
    state = run(linear(), client_data(), 1)
    later = run(linear(frozen="norm.running_var"), client_data(), 1, state)
    assert (later.weights["norm.running_var"] == state.weights["norm.running_var"]).all()
    with pytest.raises(ValueError, match="was 'float32\\[3\\], frozen'"):
        run(linear(), client_data(), 1, later)
