"""Each platform's variables for a job of two nodes, and ways to start the launcher under them."""

import json
import os
import sys

from support import jobs

SECRET = {"GLUONDIST_SECRET": "a secret for the tests"}
# Tells where it runs, and then does as its arguments say. It needs no MXNet, so it starts at once.
TINY = """
    import os, pathlib, socket, sys, time
    rank, attempt = (int(os.environ[f"GLUONDIST_{name}"]) for name in ("RANK", "ATTEMPT"))
    print("rank", rank, "of", os.environ["DMLC_NUM_WORKER"], "on", socket.gethostname())
    exec(" ".join(sys.argv[1:]))
"""
# The update on the servers works only if every node has the same job secret.
ON_SERVERS = """
    import os, pathlib, time
    import mxnet as mx
    store = mx.kv.create("dist_sync")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    weight = mx.nd.zeros(1)
    store.init(0, weight)
    store.push(0, mx.nd.array([store.rank + 1]))
    store.pull(0, weight)
    print("weight", weight.asscalar(), "at", os.environ["DMLC_NODE_HOST"])
    while pathlib.Path("hold").exists():
        time.sleep(0.05)
"""


def variables(platform, node, names=("host1", "host2")):
    places = [f"{name}:{2300 + n}" for n, name in enumerate(names)]
    task = {"type": ("chief", "worker")[node], "index": 0}
    return {
        "Slurm": {
            "SLURM_JOB_ID": "7",
            "SLURM_PROCID": str(node),
            "SLURM_STEP_NODELIST": ",".join(names),
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        },
        "Open MPI": {
            "OMPI_COMM_WORLD_RANK": str(node),
            "OMPI_COMM_WORLD_SIZE": "2",
            "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        },
        "TF_CONFIG": {
            "TF_CONFIG": json.dumps(
                {"cluster": {"worker": places[1:], "chief": places[:1]}, "task": task}
            )
        },
        "TensorPort": {
            "JOB_NAME": "worker",
            "TASK_INDEX": str(node),
            "WORKER_HOSTS": ",".join(places),
        },
        "SageMaker": {"SM_HOSTS": json.dumps(names[::-1]), "SM_CURRENT_HOST": names[node]},
        "FfDL": {"LEARNER_ID": str(node + 1), "NUM_LEARNERS": "2", "LEARNER_NAME_PREFIX": "learn"},
        "Kubernetes": {
            "JOB_COMPLETION_INDEX": str(node),
            "GLUONDIST_NODES": "2",
            "HOSTNAME": f"train-{node}",
        },
    }[platform]


class Under:
    """Stands where a Job takes a cluster, to put a program such as mpirun before the launcher."""

    def __init__(self, *prefix, cluster=None, launcher=True):
        self.prefix, self.cluster, self.launcher = list(map(str, prefix)), cluster, launcher

    def command(self, argv, host, cwd):
        argv = self.prefix + (argv if self.launcher else argv[2:])
        return self.cluster.command(argv, host, cwd) if self.cluster else argv


def mpirun(*flags):
    jobs.needs_mpi()
    return ["mpirun", "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0), *flags]


def path_with_gluondist():
    return f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120


def last_line(job):
    return job.output.splitlines()[-1]
