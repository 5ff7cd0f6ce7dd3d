"""The LoRA job, at site processes. `make test-torch` runs it; it downloads a model."""

import json
import runpy
import shutil

import pytest

import fedcomp as fc
from examples.learning import messages
from tests.jobs.support import Clinics
from tests.processes import ROOT, output_of

pytest.importorskip("torch")
pytest.importorskip("transformers")


def test_sites_approve_and_run_a_lora_job_from_its_folder_alone(tmp_path):
    folder = shutil.copytree(ROOT / "examples/jobs/lora", tmp_path / "job")
    job, out = folder / "job.toml", tmp_path / "out"
    # The sites' draws are their secret, so only a job with a seed can equal its simulation.
    job.write_text(job.read_text().replace("[job]", "[job]\nseed = 0"))
    output_of("-m", "examples.learning.messages", tmp_path)
    files = {site: tmp_path / f"{site}.npz" for site in messages.SITES}
    with Clinics(tmp_path, files=files, data="messages") as clinics:
        clinics.start_parties(OMP_NUM_THREADS="1")
        assert "It imports: fedcomp, functools, torch, transformers" in clinics.at(
            "A", "review", job
        )
        clinics.approve(job, "--acknowledge")
        with fc.record() as transcript:
            clinics.command("run", job, "--kit", clinics.kit("server"), "--out", out)
        clinics.command("verify", out, "--roster", clinics.kit("A") / "roster.json")
    simulated = tmp_path / "simulated"
    output_of("-m", "fedcomp", "run", job, *files.values(), "--out", simulated, OMP_NUM_THREADS="1")
    real, local = (json.loads((each / "results.json").read_text()) for each in (out, simulated))
    assert real == {**local, "signed": real["signed"]}

    adapters = fc.learning.NPModelLocator(out, "model-4.npz").locate_model("server").weights
    assert sum(array.size for array in adapters.values()) == 12 * 2 * 4 * 384 + 3 * 385
    assert sum(message.nbytes for message in transcript) < 2e7  # The encoder has 9e7 bytes.
    trainer = runpy.run_path(folder / "triage.py")["classifier"]
    scores, _ = trainer.evaluate(trainer.initial_weights() | adapters, messages.load()[1])
    assert scores["accuracy"] > 0.8
