"""What a platform's variables say about the job. One pure function for each platform.

Each returns None unless its whole set of variables is there, since other software uses some of
the same names. With the whole set there, a value that makes no sense is an error.
"""

from __future__ import annotations

import json
import re
import zlib
from dataclasses import dataclass, replace
from typing import List, Mapping, Optional, Sequence, Tuple

from . import slurm
from .description import ClusterError, Host
from .variables import Env, endpoint, endpoints, has, malformed, number, read

DEFAULT_PORT = 29400
BY_HAND = "a start by hand"
Endpoints = List[Tuple[str, Optional[int]]]


@dataclass(frozen=True)
class Platform:
    """A job in which every node runs the launcher. The first node coordinates."""

    name: str
    hosts: tuple[Host, ...]  # one for each node
    index: int | None  # this node's; None for one that takes no part
    coordinator: str | None  # the first node's name or address, if the platform tells it
    port: int = DEFAULT_PORT
    interface: str | None = None
    job: str = ""  # tells this job from another that meets on the same port
    has_names: bool = True  # or else `hosts` holds stand-ins, and each node brings its name
    has_order: bool = True  # or else `index` gives only this node's role
    starts_ranks: bool = False  # as mpirun and srun do: MPI works, and all output is merged


def detect(env: Env, workers: int | None = None) -> Platform | None:
    """The innermost platform. `workers` is -n, and HOSTNAME should be this host's full name."""
    if "GLUONDIST_PROCESS" in env:  # the variables describe the job that we are a worker of
        return None
    return (
        open_mpi(env)
        or srun(env)
        or (dmlc(env) if workers is None else None)  # people leave these in their shells
        or tf_config(env)
        or sagemaker(env)
        or ffdl(env)
        or tensorport(env)
        or kubernetes(env, workers)
    )


def open_mpi(env: Env) -> Platform | None:
    if not has(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return None
    size = number(env, "OMPI_COMM_WORLD_SIZE", 1)
    rank = number(env, "OMPI_COMM_WORLD_RANK", 0, size - 1)
    hosts = tuple(Host(f"rank {n}") for n in range(size))
    job = env.get("PMIX_NAMESPACE", "") + env.get("OMPI_MCA_orte_precondition_transports", "")
    return Platform("Open MPI", hosts, rank, None, job=job, has_names=False, starts_ranks=True)


def srun(env: Env) -> Platform | None:
    # A batch script has a SLURM_PROCID but no step. In `srun --pty bash` only one task is ours.
    if not has(env, "SLURM_PROCID", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS"):
        return None
    if "SLURM_PTY_PORT" in env:
        return None
    size = number(env, "SLURM_STEP_NUM_TASKS", 1)
    rank = number(env, "SLURM_PROCID", 0, size - 1)
    names = read(env, "SLURM_STEP_NODELIST", slurm.expand_hosts, "a list such as a1,b[02-05]")
    counts = [len(range(n, size, len(names))) for n in range(len(names))]
    if has(env, "SLURM_STEP_TASKS_PER_NODE"):
        expected = f"counts such as 2(x3),1 for {size} tasks on {len(names)} nodes"
        counts = read(env, "SLURM_STEP_TASKS_PER_NODE", slurm.expand_counts, expected)
        if (len(counts), sum(counts)) != (len(names), size):
            raise malformed(env, "SLURM_STEP_TASKS_PER_NODE", expected)
    hosts = tuple(Host(name) for name, count in zip(names, counts) for _ in range(count))
    job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    port = 20000 + zlib.crc32(job.encode()) % 9000  # other jobs share the node
    return Platform("Slurm", hosts, rank, names[0], port, job=job, starts_ranks=True)


def dmlc(env: Env) -> Platform | None:
    sizes = ("DMLC_NUM_SERVER", "DMLC_NUM_WORKER")
    if not has(env, "DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", *sizes):
        return None
    counts = {"server": number(env, sizes[0], 1), "worker": number(env, sizes[1], 1)}
    hosts = [Host("scheduler", role="scheduler")]
    hosts += [Host(f"a {role}", role=role) for role, n in counts.items() for _ in range(n)]
    roles = [host.role for host in hosts]
    index = read(env, "DMLC_ROLE", roles.index, "scheduler, server or worker")
    root, _ = read(env, "DMLC_PS_ROOT_URI", endpoint, "a host name or an IPv4 address")
    port = number(env, "DMLC_PS_ROOT_PORT", 1, 65535)
    return Platform("DMLC", tuple(hosts), index, root, port, has_names=False, has_order=False)


def tf_config(env: Env) -> Platform | None:
    def parse(text: str) -> Platform | None:
        config = json.loads(text)
        if not config.get("cluster"):  # how a job of one replica is described
            return None
        groups = {kind: list(map(endpoint, each)) for kind, each in config["cluster"].items()}
        task = config["task"]
        return _by_kind("TF_CONFIG", groups, task["type"], int(task.get("index", 0)))

    expected = (
        '{"cluster": {TYPE: ["host:port"]}, "task": {"type": TYPE, "index": N}} with the task '
        "in the cluster, and the types chief, master, worker, ps or evaluator"
    )
    return read(env, "TF_CONFIG", parse, expected) if has(env, "TF_CONFIG") else None


def tensorport(env: Env) -> Platform | None:
    lists = {"master": "MASTER_HOST", "worker": "WORKER_HOSTS", "ps": "PS_HOSTS"}
    is_listed = has(env, "WORKER_HOSTS") or has(env, "MASTER_HOST", "PS_HOSTS")
    if not (is_listed and has(env, "JOB_NAME", "TASK_INDEX")):
        return None
    groups = {kind: read(env, name, endpoints, "host:port,...") for kind, name in lists.items()}
    kind = env["JOB_NAME"]
    if not groups.get(kind):
        raise malformed(env, "JOB_NAME", " or ".join(kind for kind in groups if groups[kind]))
    return _by_kind("TensorPort", groups, kind, number(env, "TASK_INDEX", 0, len(groups[kind]) - 1))


def _by_kind(name: str, groups: Mapping[str, Endpoints], kind: str, index: int) -> Platform:
    """TensorFlow's layout. Where it has replicas to serve, the others only train."""
    trains = "worker" if groups.get("ps") else "both"
    kinds = {"chief": trains, "master": trains, "worker": trains, "ps": "server"}
    roles = {place: role for each, role in kinds.items() for place in groups.get(each, [])}
    if index < 0 or kind not in (*kinds, "evaluator"):
        raise ValueError(kind)
    places = list(roles)
    own = None if kind == "evaluator" else places.index(groups[kind][index])
    hosts = tuple(Host(host, role=role) for (host, _), role in roles.items())
    return Platform(name, hosts, own, places[0][0], places[0][1] or DEFAULT_PORT)


def sagemaker(env: Env) -> Platform | None:
    def parse(text: str) -> list[str]:
        names = json.loads(text)
        if not (names and isinstance(names, list)):
            raise ValueError(text)
        return sorted((endpoint(name)[0] for name in names), key=natural_order)

    if not has(env, "SM_HOSTS", "SM_CURRENT_HOST"):
        return None
    names = read(env, "SM_HOSTS", parse, 'a list such as ["algo-1", "algo-2"]')
    index = read(env, "SM_CURRENT_HOST", names.index, "one of SM_HOSTS")
    interface = env.get("SM_NETWORK_INTERFACE_NAME")
    return Platform("SageMaker", tuple(map(Host, names)), index, names[0], interface=interface)


def ffdl(env: Env) -> Platform | None:
    if not has(env, "LEARNER_ID", "NUM_LEARNERS", "LEARNER_NAME_PREFIX"):
        return None
    size = number(env, "NUM_LEARNERS", 1)
    prefix, _ = read(env, "LEARNER_NAME_PREFIX", endpoint, "a host name")
    hosts = tuple(Host(f"{prefix}-{n}.{prefix}") for n in range(size))
    return Platform("FfDL", hosts, number(env, "LEARNER_ID", 1, size) - 1, hosts[0].name)


def kubernetes(env: Env, workers: int | None) -> Platform | None:
    """An Indexed Job. Its pods are named JOB-INDEX.SERVICE, and are not told how many they are."""
    pod = re.fullmatch(r"([\w-]+)-[0-9]+(\..+)?", env.get("HOSTNAME", ""))
    if not has(env, "JOB_COMPLETION_INDEX") or not (pod or has(env, "GLUONDIST_NODES")):
        return None
    size = number(env, "GLUONDIST_NODES", 1) if has(env, "GLUONDIST_NODES") else workers
    if size is None:
        raise ClusterError(
            "JOB_COMPLETION_INDEX says that this is a Kubernetes Indexed Job, but not its size: "
            "set GLUONDIST_NODES to its `completions`, or pass --launcher local to run alone"
        )
    index = number(env, "JOB_COMPLETION_INDEX", 0, size - 1)
    if pod:
        domain = pod[2] or f".{pod[1]}"
        hosts = tuple(Host(f"{pod[1]}-{n}{domain}") for n in range(size))
        return Platform("Kubernetes", hosts, index, hosts[0].name)
    if size > 1 and not has(env, "GLUONDIST_COORDINATOR"):
        raise malformed(env, "HOSTNAME", "JOB-INDEX; or name pod 0 in GLUONDIST_COORDINATOR")
    hosts = tuple(Host(f"pod {n}") for n in range(size))
    return Platform("Kubernetes", hosts, index, None, has_names=False)


def with_overrides(platform: Platform, env: Env, ports: tuple[int, int] | None) -> Platform:
    """--port-range, and then GLUONDIST_COORDINATOR, win over where the platform has nodes meet."""
    name, port = platform.coordinator, None
    if has(env, "GLUONDIST_COORDINATOR"):
        name, port = read(env, "GLUONDIST_COORDINATOR", endpoint, "host or host:port")
    return replace(platform, coordinator=name, port=port or (ports[0] if ports else platform.port))


def one_server_a_machine(hosts: Sequence[Host]) -> list[Host]:
    """Of several nodes on one machine, only the first has a server beside it."""
    first = {host.label: n for n, host in reversed(list(enumerate(hosts)))}
    return [
        replace(host, role="worker") if host.role == "both" and first[host.label] != n else host
        for n, host in enumerate(hosts)
    ]


def natural_order(name: str) -> str:
    """A key that puts algo-2 before algo-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)
