"""A real deployment for tests: kits in a folder, and a process for each party, on loopback.

    with Deployment(tmp_path, ["A", "B", "C"]) as deployment:
        deployment.set_policy(*deployment.sites, python_functions=["tests.x.y:train"])
        deployment.start_all({site: {"heart": files[site]} for site in deployment.sites})
        with deployment.context(fc.fhe_pipeline()):
            total(fc.SiteData("heart"))

The processes can import `tests.*`. A command takes `--kit`, `deployment.kit("server")`. Starting
the parties takes a few seconds, so share one deployment between a module's tests.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import attrs

import fedcomp as fc
from fedcomp.deployment.trust import kit, policy
from fedcomp.deployment.trust.certificates import expiry_in

ROOT = Path(__file__).absolute().parents[2]
PATIENCE = 120  # Seconds; only a failing test waits so long.
_POLICIES = {
    "server": policy.ServerPolicy,
    "keyholder": policy.KeyHolderPolicy,
    "site": policy.SitePolicy,
}


def free_address():
    """Below the ports that the system hands out, since it is free while no server listens."""
    while True:
        port = 12_000 + secrets.randbelow(20_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"


def environment(**extra):
    """This process's, with the checkout importable and no proxy."""
    own = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    paths = [str(ROOT), *filter(None, [own.get("PYTHONPATH")])]
    return {**own, "PYTHONPATH": os.pathsep.join(paths), **extra}


def wait_until(condition, what):
    """`what` may be a function, to describe the state at the time of the failure."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Timed out: {what() if callable(what) else what}"
        time.sleep(0.02)
    return found


class Deployment:
    def __init__(self, folder, sites=("A", "B", "C"), keyholders=1, module="fedcomp"):
        self.folder, self.sites, self.address = Path(folder), tuple(sites), free_address()
        self.processes = {}
        self._launches = {}
        self._module, kits = module, self.folder / "kits"
        roster = kit.provision(kits, self.address, self.sites, expiry_in(365), keyholders)
        self.keyholders = roster.keyholders

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def kit(self, name):
        return self.folder / "kits" / name

    def role(self, name):
        return "keyholder" if name in self.keyholders else "server" if name == "server" else "site"

    def set_policy(self, *names, **settings):
        """Edits these parties' policy files, which they read when they next start."""
        for name in names:
            path = self.kit(name) / kit.POLICY
            old = policy.load_policy(path, _POLICIES[self.role(name)], is_trial=True)
            path.write_text(policy.format_policy(attrs.evolve(old, **settings)), "utf-8")

    def start(self, name, data=None, *, arguments=(), env=None):
        """Starts a site with `data`, {name: file}, or a key holder. Does not wait for it."""
        assert name not in self.processes, f"{name} is running"
        command = [self.role(name), self.kit(name), *arguments]
        for data_name, path in (data or {}).items():
            command += ["--data", f"{data_name}={path}"]
        self._launches[name] = command, env or {}
        self._launch(name)

    def start_all(self, data, *, env=None):
        """Starts the key holders and each site of `data`, {site: {name: file}}, and waits."""
        for name in self.keyholders:
            self.start(name, env=env)
        for site, own in data.items():
            self.start(site, own, env=env)
        self.wait_ready(*self.keyholders, *data)

    def restart(self, *names):
        """Starts parties again as they last were, stopping any that still run, and waits."""
        if running := [name for name in names if name in self.processes]:
            self.stop(*running)
        for name in names:
            self._launch(name)
        self.wait_ready(*names)

    def _launch(self, name):
        command, env = self._launches[name]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", self._module, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**env),
            )

    def wait_ready(self, *names):
        for name in names:
            self.wait_for_log(name, "is ready")

    def wait_for_log(self, name, text):
        def has_text():
            has_ended = self.processes[name].poll() is not None
            assert text in self.log(name) or not has_ended, f"{name} ended:\n{self.log(name)}"
            return text in self.log(name)

        wait_until(has_text, lambda: f"{name} never said {text!r}:\n{self.log(name)}")

    def context(self, compiler_fn, **settings):
        return fc.remote_context(self.kit("server"), compiler_fn, **settings)

    def log(self, name):
        """What a party has printed since it last started; it says why a site declined."""
        return (self.folder / f"{name}.log").read_text("utf-8")

    def audit(self, name, event=None):
        lines = (self.kit(name) / kit.AUDIT_LOG).read_text("utf-8").splitlines()
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def stop(self, *names):
        """Sends SIGTERM to these parties, or to all. Returns their exit codes by name."""
        stopping = {name: self.processes.pop(name) for name in names or [*self.processes]}
        for process in stopping.values():
            process.send_signal(signal.SIGCONT)
            process.terminate()
        for process in stopping.values():
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
        return {name: process.wait() for name, process in stopping.items()}
