"""What a site's officer needs to know about a job, before approving it. Its code is never run."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterator
from typing import Any

from fedcomp.analytics.report import Document, Facts, Item, Section
from fedcomp.approval.approving import other_cohorts
from fedcomp.approval.checks import objections
from fedcomp.approval.job_flags import JobFindings, examine_job, imports_of
from fedcomp.approval.review import Review, flagged, summary, verdict
from fedcomp.core.formatting import counted
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.approvals import Approvals, JobApproval
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs import bundle
from fedcomp.jobs.checkpoints import state_folder
from fedcomp.jobs.file import Job


def review_job(job: Job, kit: Kit, policy: SitePolicy, source: DataSource) -> Review:
    found = examine_job(job, kit, source)
    obstacles = [*objections(job, kit, policy), *found.problems, *other_cohorts(job, kit)]
    no_flags = Section("No flags", ["That does not show that its code is safe."])
    sections = [
        *_what_differs(job, kit),
        flagged(found.flags) if found.flags else no_flags,
        verdict(job, obstacles),
        summary(job, kit, policy),
        _what_leaves(job),
        Section("Privacy", [*_privacy(job, found, kit)], is_caution=not job.privacy),
        _what_it_reads(job, found),
        _how_it_trains(job),
        *_code(job),
    ]
    return Review(Document(sections, f"Review of a training job, for {kit.name}"), not obstacles)


def _what_differs(job: Job, kit: Kit) -> Iterator[Section]:
    approvals = [each for each in Approvals(kit.folder).all() if isinstance(each, JobApproval)]
    alike = [each for each in approvals if each.fingerprint == job.digest] or [
        each for each in approvals if (each.title, each.data) == (job.title, job.data)
    ]
    if not alike:
        return
    text = f"the job {alike[-1].fingerprint[:12]}, approved on {alike[-1].approved:%Y-%m-%d}"
    if alike[-1].fingerprint == job.digest:
        yield Section("It was approved before", [f"It is {text}."])
        return
    changes = difflib.ndiff(_lines(alike[-1].document), _lines(job.document))
    words = {"-": "removed", "+": "added"}
    pairs = [(words[line[0]], line[2:].expandtabs()) for line in changes if line[0] in words]
    text = f"It needs a new approval. Beside {text}, these lines differ:"
    yield Section("What differs from the approved job", [text, Facts(pairs)])


def _lines(document: dict[str, Any]) -> list[str]:
    lines = []
    for table, entries in document.items():
        for key, value in entries.items():
            if table == bundle.SOURCE:
                lines += [f"{key}: {line}" for line in value.split("\n")]
            else:
                lines.append(f"[{table}] {key} = {json.dumps(value, ensure_ascii=False)}")
    return lines


def _what_leaves(job: Job) -> Section:
    rounds = ", ".join(map(str, job.models))
    models = f"The model after round {rounds}, less any local and pretrained frozen weights."
    counts = "the number of examples" + "".join(f", the mean {name!r}" for name in job.metrics)
    to_analyst = [models if job.models else "No model.", f"For each round of training: {counts}."]
    if job.evaluation:
        scores = "".join(f", the mean {name!r}" for name in job.evaluation)
        to_analyst.append(f"For each round's model, as scored: the number of examples{scores}.")
    to_sites = [
        "All of that, and every round's summed update and model.",
        "For each tensor, the sum of the sizes of the sites' largest changes, as powers of two.",
    ]
    items = [
        Item("The analyst gets, at the end, over all the sites together and signed", to_analyst),
        Item("The other sites see", to_sites),
    ]
    text = (
        "This site's own update and metrics leave it only under masks, into sums over all the "
        "sites. The server opens none of those sums, and chooses no model."
    )
    return Section("What leaves this site", [*items, text])


def _privacy(job: Job, found: JobFindings, kit: Kit) -> Iterator[str]:
    if not (privacy := job.privacy):
        yield (
            "It adds no noise. A model can memorise its data, and code or starting weights can be "
            "made so that it does. The rules on small counts and the history do not apply to a "
            "job. The remedy is [privacy]."
        )
        return
    yield (
        "This site trains by DP-SGD, with noise that only it knows. All its rounds of training "
        f"spend at most an epsilon of {privacy['epsilon']:g}, at a delta of {privacy['delta']:g}, "
        f"with each example's gradient clipped to {privacy['clip_norm']:g}. That needs the code to "
        "treat each row by itself, and to keep nothing of it. It does not cover the numbers of "
        "examples, any evaluation, or whether and when this site answers."
    )
    if found.most_rows == 1:
        yield f"No two rows here have the same {job.id!r}, so that protects each patient."
    elif found.most_rows:
        yield f"That protects a row, not a patient: one has up to {found.most_rows} rows here."
    else:
        yield "That protects a row. The job names no `id`, so a patient may have several."
    folder = state_folder(kit.folder)
    if budget := found.budget:
        yield (
            f"By {folder}, this site has spent an epsilon of {budget.spent:.3g}, of its budget of "
            f"{budget.epsilon:g}. It declines a job that would go past that."
        )
    else:
        yield f"{folder} has no privacy budget yet, so this job's epsilon would become the budget."
    yield "To set the budget, approve with --budget EPSILON."


def _what_it_reads(job: Job, found: JobFindings) -> Section:
    types = job.document["inputs"]
    rows = "every row" if found.rows is None else f"all {counted(found.rows, 'row')}"
    text = f"Its code is given {rows} of {job.data!r}, with:"
    return Section("What it reads", [text, *(Item(f"{n}, as {types[n]}") for n in job.inputs)])


def _how_it_trains(job: Job) -> Section:
    starts = [f"those in {job.weights}"] if job.weights else []
    starts += [f"those of the digest {job.pretrained}"] if job.pretrained else []
    seed = "that only the sites know" if job.seed is None else f"of {job.seed}"
    facts = [
        ("Rounds", f"{job.rounds}, of {job.algorithm}"),
        *((f"Function to {use}", getattr(job, use)) for use in ("start", "train", "evaluate")),
        ("Optimiser of the summed updates", repr(job.optimizer)),
        ("Starting weights", "; ".join([*starts, f"what the code draws from a seed {seed}"])),
        *((f"Weights that are {key}", ", ".join(names)) for key, names in job.patterns.items()),
        *((key, json.dumps(value)) for key, value in (job.config | job.schedule).items()),
    ]
    return Section("How it trains", [Facts([pair for pair in facts if pair[1]])])


def _code(job: Job) -> Iterator[Section]:
    text = (
        "It runs as this site's user, and nothing confines it: it could read any file of that "
        "user, this site's keys among them, and use the network. All of the above holds only if it "
        "does nothing but train. Have it read by someone who knows Python."
    )
    imports = f"It imports: {', '.join(imports_of(job.source)) or 'nothing'}."
    files = [Item(f"{name}, with the SHA-256 {digest}") for name, digest in job.attached.items()]
    carried = ["It also carries these files, which are in the analyst's folder:", *files]
    yield Section("Its code", [text, imports, *(carried if files else ())], is_caution=True)
    for name, source in job.source.items():
        lines = source.rstrip("\n").expandtabs().split("\n")
        numbered = [(f"{n:0{len(str(len(lines)))}}", line) for n, line in enumerate(lines, 1)]
        yield Section(name, [Facts(numbered)])
