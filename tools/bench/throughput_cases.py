"""Pictures a second on two workers, against PyTorch and against workers that never talk."""

from __future__ import annotations

import statistics
from shutil import which

from .bursts import in_bursts, quartiles, ratio
from .running import LAUNCH, PROGRAMS, Figures, has_bfloat16, torchrun

BATCH = 256  # the quick and the accurate recipe's
OURS = "gluondist"
# What a laptop without AVX-512 would run: in both oneDNNs, in PyTorch's own kernels and in BLAS.
AVX2 = {
    "DNNL_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def throughput(recipe: str, rounds: int, is_held_to_avx2: bool = False) -> Figures:
    uses_bfloat16 = has_bfloat16() and not is_held_to_avx2  # emulation is never faster
    kinds = [OURS, "never talking", "only waiting", "shard_optimizer", "gluon.Trainer"]
    kinds += ["float32"] * uses_bfloat16
    ours = [PROGRAMS / "recipe_steps.py", recipe]
    commands = [[*LAUNCH, "-n", 2, *ours, *kinds, "--kvstore", "dist_sync"]]
    if which("mpirun"):
        commands.append([*LAUNCH, "-n", 2, *ours, "mpi", "--kvstore", "mpi"])
    casts = ["float32", *["autocast"] * uses_bfloat16]
    settings = [*casts, *(f"{cast}, compile" for cast in casts)]
    if is_held_to_avx2 and recipe == "accurate":
        settings = casts  # compiled, its loss becomes NaN within ten steps
    commands.append([*torchrun(), PROGRAMS / "torch_peer.py", recipe, *settings])

    rates = in_bursts(rounds, commands, **(AVX2 if is_held_to_avx2 else {}))
    figures = {name: quartiles([BATCH * rate for rate in own]) for name, own in rates.items()}
    peers = [name for name in rates if name.startswith("PyTorch")]
    fastest = max(peers, key=lambda name: statistics.median(rates[name]))
    for name in rates:
        if name == fastest or name not in (OURS, *peers):
            figures[f"{OURS} / {name}"] = ratio(rates[OURS], rates[name])
    figures["only waiting / never talking"] = ratio(rates["only waiting"], rates["never talking"])
    return figures
