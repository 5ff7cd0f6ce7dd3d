"""Jobs on local files, against `fc.learning`, which averages by other code."""

import math
import runpy
import shutil

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.report import as_text
from fedcomp.cli.main import main
from fedcomp.jobs import results, site_model, words
from fedcomp.jobs.checkpoints import Checkpoints
from tests.jobs.support import CODE, SITES, rows_of, run, write_job, write_rows
from tests.processes import ROOT


@pytest.fixture
def files(tmp_path):
    return write_rows(tmp_path)


@pytest.mark.parametrize("outputs", [3, 1200])
@pytest.mark.parametrize(
    ("job", "optimizer", "options"),
    [
        ({}, {}, {}),
        ({}, {"kind": "adam", "learning_rate": 0.1}, {"optimizer": fc.learning.Adam(0.1)}),
        ({"local": ["bias"]}, {"momentum": 0.5}, {"optimizer": fc.learning.SGD(1, 0.5)}),
        ({"algorithm": "scaffold", "train": "lines:corrected"}, {}, {}),
    ],
)
def test_a_job_trains_as_a_process_does(
    tmp_path, files, monkeypatch, outputs, job, optimizer, options
):
    monkeypatch.setattr(words, "PIECE", 1501)  # So that pieces and slices end inside tensors.
    monkeypatch.setattr(site_model, "_SLICE", 777)
    write_job(tmp_path, text := CODE.replace("1200", str(outputs)))
    code = runpy.run_path(tmp_path / "lines.py")
    first = code["start"](np.random.default_rng(1))
    np.savez(tmp_path / "first.npz", **first)
    rates = [0.3, 0.2, 0.1]
    job = {**job, "weights": "first.npz", "start": None}
    path = write_job(tmp_path, text, job=job, optimizer=optimizer, schedule={"rate": rates})
    content, model = run(path, files=files)

    build = fc.learning.scaffold if "algorithm" in job else fc.learning.federated_averaging
    train = code["corrected" if "algorithm" in job else "train"]
    process = build(train, first, metrics=["loss"], local=job.get("local", ()), **options)
    state, data = process.initialize(), [*map(rows_of, range(3))]
    for rate, found in zip(rates, content["history"], strict=True):
        state, metrics = process.next(state, data, config={"rate": rate})
        scores = process.evaluate(state, code["evaluate"], data, metrics=["loss"])
        assert (found["num_examples"], found["eval_num_examples"]) == (51, 51)
        assert [found["loss"], found["eval_loss"]] == pytest.approx(
            [metrics["loss"], scores["loss"]], 1e-5
        )
    assert model.keys() == state.weights.keys() == first.keys() - {*job.get("local", ())}
    for name, expected in state.weights.items():
        assert model[name].dtype == expected.dtype
        np.testing.assert_allclose(model[name], expected, atol=5e-6)


def test_wide_words_keep_sums_of_any_size_and_sign():
    random = np.random.default_rng(0)
    values = random.normal(size=(5, 999)) * 10.0 ** random.integers(-3, 23, 999)
    values[:, :3] = (
        [[2.0**31, 2.0**-17, 1e20]] + [[-(2.0**31) + 2.0**-20, 0, -1e20]] + [[0] * 3] * 3
    )
    total = sum(map(words.encode_wide, values))
    exact = [math.fsum(column) for column in values.T]
    np.testing.assert_allclose(words.decode_wide(total), exact, rtol=3e-16, atol=2.0**-62)
    for bad in (np.nan, np.inf, 2e24):
        with pytest.raises(fc.BoundsError):
            words.encode_wide(np.array([1, bad]))


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_two_values_share_a_word_up_to_the_largest_total(size, signs):
    steps = np.where(np.arange(size) < (size + 1) // 2, *signs) * (2.0**22 - np.arange(size))
    words.unpack(sum([words.pack(steps)] * 4), out=(found := np.empty(size)))
    np.testing.assert_array_equal(found, 4 * steps)


def test_starting_weights_are_secret_unless_the_job_has_a_seed(tmp_path, files):
    def digests(**job):
        path = write_job(tmp_path, job={"rounds": 1, **job})
        return {run(path, files=files)[0]["models"][0]["digest"] for _ in range(2)}

    assert (len(digests()), len(digests(seed=3))) == (2, 1)


def test_pretrained_weights_must_be_listed_and_frozen_ones_are_not_sent_back(tmp_path, files):
    code = CODE.replace("np.zeros(outputs, np.float32)", "np.arange(outputs, dtype='f4') / 999")
    with pytest.raises(fc.InvalidValueError, match="pretrained = ") as raised:
        run(write_job(tmp_path, code), files=files)
    job = {"pretrained": raised.value.message.split('"')[-2], "frozen": ["bias", "running_mean"]}
    assert {*run(write_job(tmp_path, code, job=job), files=files)[1]} == {"kernel", "batches"}
    # Nobody else could make a frozen weight that was drawn from the sites' seed.
    drawn = write_job(tmp_path, job={"frozen": ["kernel"]})
    assert "kernel" in run(drawn, files=files)[1]
    for edit in (("/ 999", "/ 998"), ("np.zeros(4,", "np.ones(4,")):
        with pytest.raises(fc.InvalidValueError, match="pretrained = "):
            run(write_job(tmp_path, code.replace(*edit), job=job), files=files)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('note("trained")', "data['z']", "failed at lines.py:32 with KeyError: 'z'"),
        ('note("imported")', "import absent_module", "lines.py:15 with ModuleNotFoundError"),
        ("len(errors), {", "0, {", "at least one example"),
        ('{"loss": np.square(errors).mean()}', "{}", "no number for the metric 'loss'"),
        ('weights["batches"] + 1', '0\n    weights["bias"][0] = np.inf', "bias is NaN or infinite"),
        ("return weights, len", "return weights\n    len", r"returns \(weights, num_examples\)"),
        ("def train", "def other", "lines:train, which is no function"),
    ],
)
def test_a_mistake_in_the_code_is_named_and_leaves_no_results(tmp_path, files, old, new, message):
    assert old in CODE
    code = CODE.replace(old, new)
    with pytest.raises(fc.FedcompError, match=message):
        run(write_job(tmp_path, code), files=files)
    assert not [*(tmp_path / "out").iterdir()]


@pytest.mark.parametrize("bad", ["np.nan", "-np.inf", "1e30"])
def test_a_metric_that_is_no_number_at_one_site_spoils_only_itself(tmp_path, files, bad):
    options = {"job": {"seed": 1}, "outputs": {"metrics": ["loss", "odd"], "evaluation": ["loss"]}}
    is_bad = f'len(data["y"]) == {len(rows_of(1)["y"])} and weights["batches"] == 2'

    def run_with(value):
        odd = f"{value} if {is_bad} else "
        code = CODE.replace(
            '{"loss": np.square(errors).', f'{{"odd": {odd}1, "loss": np.square(errors).'
        )
        code = code.replace('{"loss": np.square(errors_of', f'{{"loss": {odd}np.square(errors_of')
        return run(write_job(tmp_path, code, **options), files=files)[0]

    found, expected = run_with(bad), run_with("1")
    expected["history"][1] |= {"odd": None, "eval_loss": None}
    assert (found["history"], found["models"]) == (expected["history"], expected["models"])
    assert as_text(results.summary(found)).count("NaN") == 2


def test_an_update_that_cannot_be_summed_is_not_saved(tmp_path, files, monkeypatch):
    saved = []
    monkeypatch.setattr(Checkpoints, "save", lambda *arguments: saved.append(arguments))
    code = CODE.replace(
        "return weights, len", 'weights["bias"] += 1e30\n    return weights, len', 1
    )
    with pytest.raises(fc.BoundsError, match="over 1e24"):
        run(write_job(tmp_path, code), files=files)
    assert not saved


def test_a_run_replaces_neither_its_starting_weights_nor_signed_results(tmp_path, files):
    out = shutil.copytree(ROOT / "tests/jobs/fixtures/v1/out", tmp_path / "signed")
    with pytest.raises(fc.InvalidValueError, match="results that sites signed"):
        run(write_job(tmp_path), out, files=files)
    run(write_job(tmp_path), files=files)
    with pytest.raises(fc.InvalidValueError, match="one of the job's own files"):
        run(write_job(tmp_path, job={"weights": "out/model-3.npz"}), files=files)


def test_the_example_rehearses_and_learns_from_tables(tmp_path, capsys):
    job, random = ROOT / "examples/jobs/logistic/job.toml", np.random.default_rng(0)
    assert main(["rehearse", str(job), "--out", str(tmp_path / "tried")]) == 0
    assert "REHEARSAL" in capsys.readouterr().out
    for site in SITES:
        age, stay = random.normal(60, 15, 500), random.normal(5, 5, 500)
        ill = random.random(500) < 1 / (1 + np.exp(-(age - 60) / 15 + (stay - 5) / 10))
        rows = [f"{a:.0f},{s:.0f},{int(i)},x" for a, s, i in zip(age, stay, ill, strict=True)]
        (tmp_path / f"{site}.csv").write_text("\n".join(["age,stay,readmitted,name", *rows]))
    tables = [str(tmp_path / f"{site}.csv") for site in SITES]
    assert main(["run", str(job), *tables[:2], "--out", str(tmp_path / "out")]) == 1
    assert main(["run", str(job), *tables, "--out", str(tmp_path / "out")]) == 0
    model = fc.learning.NPModelLocator(tmp_path / "out", "model-10.npz").locate_model("server")
    np.testing.assert_allclose(model.weights["slopes"], [1, -0.5], atol=0.15)
