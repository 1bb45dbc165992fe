"""Fixtures for all the tests."""

import os
import signal

import gluondist  # noqa: F401 (before any test imports MXNet)
import pytest
from testcluster import Cluster, Unavailable

from support import jobs

os.environ["GLUONDIST_OFFLINE"] = "1"
# Tests run side by side, and an idle thread that spins takes a core from the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("MXNET_USE_OPERATOR_TUNING", "0")
# Under nohup every launcher would ignore SIGHUP too. A handler, unlike SIG_IGN, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def launch(tmp_path):
    """`launch(flags..., command...)` starts tools/launch.py in `tmp_path` and returns the Job.

    The test fails if any process of its jobs is still alive at its end.
    """
    started = []

    def start(*arguments, **options):
        options.setdefault("cwd", tmp_path)
        started.append(jobs.Job(*arguments, **options))
        return started[-1]

    yield start
    leftovers = [process for job in started for process in job.clean_up()]
    assert not leftovers, "processes outlived their job"


@pytest.fixture(scope="session")
def cluster():
    """Two real ssh hosts."""
    try:
        with Cluster(2) as running:
            yield running
    except Unavailable as reason:
        jobs.skip_unless_ci(str(reason))
