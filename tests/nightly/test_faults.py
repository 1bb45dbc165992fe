"""Thirty seeded kills. Every job must still end with the weights of an unbroken one."""

import json
import os
import random
import signal
import time

import pytest

from support.accuracy import OBSERVED
from support.jobs import CIFAR10_DIST, Job, wait_until

JOBS, KILLS = 5, 6
ROLES = ["scheduler", "server 0", "worker 0", "worker 1"]
TRAINING = [CIFAR10_DIST, "--data", "digits", "--epochs", 30, "--train-dir", "run"]


def final_weights(folder):
    return json.loads((folder / "run/summary.json").read_text())["weights_sha256"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert not Job("-n", 2, *TRAINING, cwd=folder).succeeds().clean_up()
    return final_weights(folder)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(JOBS))
def test_random_kills(launch, tmp_path, unbroken, seed):
    dice = random.Random(seed)
    moments = ["starting", "writing", "writing", *["training"] * (KILLS - 3)]
    dice.shuffle(moments)
    job = launch("-n", 2, "--max-restarts", KILLS, OBSERVED, "a slow disk", *TRAINING)
    for attempt, moment in enumerate(moments, start=1):
        job.wait_for("gluondist: starting", attempt)
        victim = "worker 0" if moment == "writing" else dice.choice(ROLES)  # the leader writes
        assert wait_until(
            lambda: len({e.get("GLUONDIST_PROCESS") for e in job.processes().values()}) > 4
        )
        pid = job.pid(victim)
        if moment == "starting":
            time.sleep(dice.uniform(0, 1))
        else:
            job.wait_for("] epoch ", job.output.count("] epoch ") + dice.randint(1, 2))
        if moment == "training":
            time.sleep(dice.uniform(0, 0.2))
        if moment == "writing":
            assert wait_until(lambda: any(tmp_path.glob("run/.unfinished-checkpoint*")))
        os.kill(pid, signal.SIGKILL)
        print(f"killed {victim} while {moment}")
        job.wait_for(
            f"{victim} on localhost was killed by SIGKILL\ngluondist: restart {attempt} of"
        )
    job.succeeds()
    assert final_weights(tmp_path) == unbroken and "damaged" not in job.output
