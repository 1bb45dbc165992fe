"""`%%launch`, in a real kernel."""

import re
from pathlib import Path

import pytest
from gluondist import notebook
from jupyter_client import KernelManager

from support.jobs import wait_until


class Kernel:
    def __init__(self, folder):
        self.folder = folder / "work"
        self.folder.mkdir()
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=str(self.folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, code, interrupt_after=None):
        """The name of the cell's exception, or None, and what it printed."""
        printed = []

        def hear(message):
            printed.append(message["content"].get("text", ""))
            if interrupt_after and interrupt_after in printed[-1]:
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=hear, timeout=120, stop_on_error=False
        )
        return reply["content"].get("ename"), re.sub(r"\x1b\[\d+m", "", "".join(printed))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("magic"))
    kernel.run("%load_ext gluondist.notebook")
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_the_cell_is_a_real_job(kernel):
    error, printed = kernel.run(
        "%%launch -n 2\nimport mxnet as mx\nprint('rank', mx.kv.create('dist_sync').rank)"
    )
    assert error is None
    assert "[worker 0] rank 0\n" in printed and "[worker 1] rank 1\n" in printed
    assert kernel.run("print(last_job.lines('worker 1'))") == (None, "['rank 1']\n")
    assert not any(kernel.folder.iterdir())


def test_a_failed_job_fails_the_cell_at_its_line(kernel):
    error, printed = kernel.run("%%launch -n 1 -s 0\nx = 0\n1 / x")
    assert error == "JobFailed"
    assert "line 3" in printed and "ZeroDivisionError" in printed
    assert kernel.run("last_job")[0] == "NameError"


def test_a_job_that_is_meant_to_fail_must(kernel):
    assert kernel.run("%%launch --fails -n 1 -s 0\nraise SystemExit(3)")[0] is None
    assert kernel.run("print(last_job.exit_code)")[1] == "3\n"
    assert kernel.run("%%launch --fails -n 1 -s 0\npass")[0] == "JobFailed"


def test_output_streams_and_an_interrupt_ends_the_job(kernel):
    cell = "%%launch -n 1 -s 0\nimport os, time\nprint('pid', os.getpid())\ntime.sleep(600)"
    error, printed = kernel.run(cell, interrupt_after="pid")
    assert error == "KeyboardInterrupt"
    worker = Path("/proc", re.search(r"pid (\d+)", printed)[1])
    assert wait_until(lambda: not worker.exists(), 10)
    assert not any(kernel.folder.iterdir())


def test_what_a_machine_lacks_is_said_but_fails_in_ci(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(notebook, "__file__", str(tmp_path / "lib/gluondist/notebook.py"))
    monkeypatch.delenv("CI", raising=False)
    assert notebook.practice_cluster() is None
    assert "NOT RUN on this machine" in capsys.readouterr().out
    monkeypatch.setenv("CI", "1")
    with pytest.raises(notebook.JobFailed, match="comes with a checkout"):
        notebook.practice_cluster()
