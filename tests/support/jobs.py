"""Runs real jobs through tools/launch.py, under a time limit, and looks for what they leave."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAUNCH = ROOT / "tools" / "launch.py"
EXAMPLES = ROOT / "examples" / "distributed_training"
CIFAR10_DIST = EXAMPLES / "cifar10_dist.py"


def skip_unless_ci(reason):
    """What a reader's machine may lack, CI must have."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def write_script(folder, source, name="script.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return folder / name


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            return result
        time.sleep(0.02)
    return result


class Job:
    """A running launcher. With `cluster` it runs on the login node, or on `host`."""

    def __init__(
        self, *arguments, cwd, env=None, cluster=None, host=None, python=sys.executable, stdout=None
    ):
        # Every process of the job inherits the mark, over ssh too, where MXNET_* is passed on.
        self.mark = uuid.uuid4().hex
        argv = [str(word) for word in (python, LAUNCH, *arguments)]
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self.process = subprocess.Popen(
            cluster.command(argv, host, cwd) if cluster else argv,
            cwd=cwd,
            env={**os.environ, "MXNET_TEST_MARK": self.mark, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout or self._log,
            stderr=self._log,
        )

    @property
    def output(self):
        """Both streams, so far."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode()

    def lines(self, name):
        """What the process `name`, such as "worker 0", has printed."""
        return re.findall(rf"^\[{name}\] (.*)$", self.output, re.MULTILINE)

    def wait_for(self, text, count=1, seconds=60):
        wait_until(
            lambda: self.output.count(text) >= count or self.process.poll() is not None, seconds
        )
        assert self.output.count(text) >= count, self.output
        return self

    def ends_with(self, code, seconds=120):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        assert self.process.returncode == code, self.output
        return self

    def succeeds(self, seconds=120):
        return self.ends_with(0, seconds)

    def processes(self):
        """The environment of each living process that carries the job's mark, by pid."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                entries = (folder / "environ").read_bytes().decode(errors="replace").split("\0")
                if f"MXNET_TEST_MARK={self.mark}" in entries:
                    found[int(folder.name)] = dict(e.split("=", 1) for e in entries if "=" in e)
        return found

    def pid(self, name):
        """Of a process of the plan."""
        return min(p for p, env in self.processes().items() if env.get("GLUONDIST_PROCESS") == name)

    def pids_running(self, text):
        """Of the job's processes whose command line holds `text`."""
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                if text.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
        return found

    def signal_launcher(self, number):
        os.kill(max(self.pids_running(str(LAUNCH))), number)  # nsenter may stand before it

    def clean_up(self):
        """End whatever is left. Returns what should not have been."""
        if self.process.poll() is None:
            for pid in self.pids_running(str(LAUNCH)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        wait_until(lambda: not self.processes(), 5)
        left = {pid: env.get("GLUONDIST_PROCESS") for pid, env in self.processes().items()}
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        return list(left.items())


def needs_mpi(kvstore="mpi"):
    if kvstore == "mpi" and not shutil.which("mpirun"):
        skip_unless_ci("needs Open MPI: install openmpi-bin")
