"""Real sites that require approval, with the tutorial's files."""

import contextlib
import io
import json
import secrets
import tomllib
from unittest import mock

from examples.study.write_files import write_files
from fedcomp.analytics.engine import remote, run
from fedcomp.analytics.engine.planning import plan_study
from fedcomp.cli.main import main
from fedcomp.deployment.trust.approvals import Approvals, StudyApproval
from fedcomp.deployment.trust.certificates import now
from fedcomp.tables import open_source
from tests.deployment.harness import ROOT, Deployment

TUTORIAL = ROOT / "examples" / "study" / "study.toml"
SITES = ("Amsterdam", "Europe", "NIH", "US")


def study_with(**analyses):
    """The tutorial's study, with other analyses."""
    return {**tomllib.loads(TUTORIAL.read_text("utf-8")), "analyses": analyses}


def run_study(deployment, study, sums="masks", only=None, progress=lambda _: None):
    with remote.connected(deployment.kit("server"), progress) as sites:
        return sites.run(plan_study(study), only, sums)


def grant(kit_folder, study, path, overrides_history=False):
    """Records an approval, with none of the review that `fedcomp approve` puts first."""
    plan, approvals = plan_study(study), Approvals(kit_folder)
    salt = next((each.salt for each in approvals.all()), secrets.token_hex(32))
    approvals.add(
        StudyApproval(
            fingerprint=plan.digest,
            approved=now(),
            title=plan.title or "",
            data=plan.data,
            sites=plan.sites,
            salt=salt,
            commitment=StudyApproval.commit_to(salt, open_source(path).fingerprint()),
            document=dict(plan.document),
            overrides_history=overrides_history,
        )
    )


class Hospitals(Deployment):
    def __init__(self, folder, module="fedcomp"):
        super().__init__(folder, SITES, 2, module)
        self.files = {path.stem: path for path in write_files(self.folder / "data")}
        self.set_policy(*SITES, require_approval=True, min_cell=5)

    def start_parties(self, **env):
        self.start_all({site: {"cgd": path} for site, path in self.files.items()}, env=env)

    run = run_study

    def local_figures(self, study, only=None):
        sources = {site: open_source(path, site=site) for site, path in self.files.items()}
        return run.run_locally(plan_study(study), sources, only=only, sums="masks").ran.figures

    def local_sums(self, study):
        """The figures of a local run, each total behind them, and each batch of queries."""
        totals, batches, advance = [], [], run._Run.advance

        def noting(self, total):
            totals.extend([] if total is None else [total.copy()])
            found = advance(self, total)
            batches.append(self.batch)
            return found

        with mock.patch.object(run._Run, "advance", noting):
            return self.local_figures(study), totals, batches

    def file_of(self, study):
        (path := self.folder / "study.json").write_text(json.dumps(study))
        return path

    def command(self, *words, code=0):
        """Returns what it printed."""
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            assert main([*map(str, words)]) == code, printed.getvalue()
        return printed.getvalue()

    def approve(self, study, *sites, options=(), code=0):
        study = self.file_of(study) if isinstance(study, dict) else study
        return "".join(
            self.command(
                "approve",
                self.kit(site),
                study,
                "--data",
                f"cgd={self.files[site]}",
                *options,
                code=code,
            )
            for site in sites or SITES
        )

    def grant(self, study, *sites, **options):
        for site in sites or SITES:
            grant(self.kit(site), study, self.files[site], **options)

    def last_refusal(self, name):
        return self.audit(name, "declined")[-1]["reason"]
