"""What only a real GPU can show. `pytest -m gpu` runs these alone."""

import json
import shutil

import pytest

from support import jobs

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU")
    import mxnet

    if not (mxnet.runtime.Features().is_enabled("CUDA") and mxnet.context.num_gpus()):
        pytest.skip("needs a GPU, and a GPU build of MXNet: make setup MXNET=cu117")


@pytest.mark.parametrize("kvstore", ["dist_sync", "dist_device_sync", "mpi"])
def test_two_workers_train_on_gpus(launch, tmp_path, kvstore):
    jobs.needs_mpi(kvstore)
    flags = ("--data", "digits", "--devices", "gpu", "--kvstore", kvstore, "--train-dir", "run")
    launch("-n", 2, jobs.CIFAR10_DIST, *flags).succeeds()
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["workers"] == 2
    assert summary["accuracy"] > 0.9
