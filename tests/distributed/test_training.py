"""The library gives the right answer on real jobs."""

import json
from pathlib import Path

import pytest

from support.jobs import needs_mpi

PROGRAMS = Path(__file__).parent / "programs"


def differences(launch, workers, *arguments, servers=1):
    flags = ["-n", workers] + ["-s", servers] * bool(servers)
    job = launch(*flags, PROGRAMS / "equivalence.py", *arguments).succeeds()
    found = json.loads(job.lines("worker 0")[-1])
    assert len(found) == 4
    return found.values()


@pytest.mark.parametrize(
    ("workers", "servers", "kvstore", "devices"),
    [
        (2, 1, "dist_sync", "cpu"),
        (3, 2, "dist_sync", "cpu:0,1"),
        (2, 2, "dist_device_sync", "cpu:0,1,2"),
        (2, None, "mpi", "cpu:0,1"),
    ],
)
def test_many_workers_equal_one(launch, workers, servers, kvstore, devices):
    needs_mpi(kvstore)
    arguments = ["--kvstore", kvstore, "--devices", devices]
    assert max(differences(launch, workers, *arguments, servers=servers)) < 1e-5


def test_without_the_first_step_cure_they_do_not(launch):
    assert min(differences(launch, 2, "--without-the-cure")) > 1e-3


SYNCHRONOUS = [
    "batchnorm_is_combined",
    "collectives",
    "first_pull_is_never_the_sum",
    "drift_stops_the_job",
    "the_leader_may_settle_shapes_alone",
    "a_lone_peek_at_the_data_is_caught",
    "nan_stops_every_rank",
    "compression_loses_nothing_for_good",
    "a_layer_that_some_workers_skip",
]


@pytest.mark.parametrize(
    ("kvstore", "checks"),
    [
        ("dist_sync", ["collectives", *SYNCHRONOUS]),
        ("dist_device_sync", ["beside_a_plain_trainer", "keys_past_the_overflow"]),
        (
            "dist_async",
            [
                "async_schedule",
                "async_does_not_wait",
                "async_keeps_a_nan_from_the_servers",
                "async_refuses_what_would_be_lost",
                "batchnorm_is_combined",
                "collectives",
            ],
        ),
    ],
)
def test_checks(launch, kvstore, checks):
    job = launch("-n", 3, "-s", 3, PROGRAMS / "checks.py", kvstore, *checks).succeeds()
    for rank in range(3):
        assert [line[:-3] for line in job.lines(f"worker {rank}") if line.endswith(" ok")] == checks


def resume(launch, *arguments, workers=2):
    flags = ["-n", workers, "--max-restarts", 1]
    lines = launch(*flags, PROGRAMS / "resumable.py", *arguments).succeeds().lines("worker 0")
    starts = [int(line.split()[-1]) for line in lines if line.startswith("from step")]
    return starts, lines[-1].split()[1:]


@pytest.mark.parametrize(
    ("kvstore", "compression"), [("dist_sync", "none"), ("dist_sync", "2bit"), ("mpi", "none")]
)
def test_killed_and_resumed_equals_unbroken(launch, kvstore, compression):
    needs_mpi(kvstore)
    mode = ["--kvstore", kvstore, "--compression", compression]
    _, unbroken = resume(launch, "a", *mode, "--seconds", 1000)
    assert resume(launch, "b", *mode, "--die-at", 70) == ([0, 64], unbroken)


def test_async_resumes_its_weights_and_schedule(launch):
    starts, (_, error, rate) = resume(launch, "a", "--kvstore", "dist_async", "--die-at", 60)
    assert starts[1] >= 50 and float(error) < 0.3
    assert float(rate) == pytest.approx(0.02 * 0.7**4)


def test_all_workers_fall_back_from_a_damaged_checkpoint(launch, tmp_path):
    _, unbroken = resume(launch, "a")
    latest = tmp_path / "a/checkpoint-00000100.npz"
    latest.write_bytes(latest.read_bytes()[:-100])
    assert resume(launch, "a") == ([96], unbroken)
    assert latest.with_suffix(".damaged").exists()


def test_async_is_refused_with_p3(launch):
    job = launch("-n", 2, "--p3", PROGRAMS / "resumable.py", "a", "--kvstore", "dist_async")
    assert "--p3 cannot run an optimizer on the servers" in job.ends_with(1).output


def test_resuming_with_another_worker_count(launch):
    arguments = ["a", "--compression", "2bit"]
    launch("-n", 2, PROGRAMS / "resumable.py", *arguments, "--die-at", 40).ends_with(137)
    starts, (_, error, _) = resume(launch, *arguments, workers=3)
    assert starts == [32] and float(error) < 0.3
