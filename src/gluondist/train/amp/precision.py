"""Training in 16 bits, with float32 weights."""

import contextlib
import functools
import socket
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd

from ... import environment
from ..backend.optimizer import LocalOptimizer
from ..checkpoint.checkpoints import Checkpoints
from ..errors import TrainingError, warn
from ..job import current_job
from . import autotune, rounding

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
MAX_TIME_RATIO = 0.9  # "auto" takes bfloat16 if a pass needs less than this of float32's time


class Precision:
    """Makes a hybridized network's training passes use 16 bits. Making one is collective.

    Convolutions, dense layers and what lies between them change. Weights, gradients, the loss and
    your own passes outside training stay float32, and so do checkpoints and exported models.

    Args:
        net: the network, initialized and hybridized, as a whole or in parts.
        trainer: its trainer.
        sample: a batch for the network, or a tuple if it has several inputs. One much smaller
            than those of training hides what bfloat16 would gain.
        precision: "float32", "bfloat16" for CPUs, "float16" for GPUs, or "auto". That takes
            bfloat16 if every worker's CPU has it, and a trial on the sample shows it to be faster.
            It goes back to float32 if the outputs come to need more digits than bfloat16 has.
        checkpoints: after its `restore`. Then a resumed run keeps what "auto" chose at first.

    Attributes:
        name: the precision that was chosen, which is the same on all workers.
    """

    def __init__(
        self,
        net: gluon.Block,
        trainer: gluon.Trainer,
        sample: Any,
        precision: str = "auto",
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._job, self._trainer = getattr(trainer, "job", None) or current_job(), trainer
        self._local = LocalOptimizer(trainer)
        self._device = self._local.parameters[0].list_ctx()[0]
        self.name, self._had_given_up = "", False
        if checkpoints:
            checkpoints.add_part("precision", trainer, self)  # on a resume, this loads the name
        is_resumed = bool(checkpoints and (self.name or trainer.optimizer.num_update))
        self._job.graph_router.route(net, None)  # the trial sees the graphs through it
        with checkpoints.keeping_random_state() if checkpoints else contextlib.nullcontext():
            asked = self._agree_on(precision)
            self.name = self._choose(net, sample, asked, is_resumed)
        self._watch = rounding.OutputWatch(self.name, trainer.optimizer, asked == "auto")
        self._watch.has_given_up = self._had_given_up and asked == "auto"
        if self.name == "float16":
            self._local.start_loss_scaler()
        if self.name != "float32":
            self._job.graph_router.route(net, self._watch)

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "has_given_up": self._watch.has_given_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.name:
            raise TrainingError("make the Precision after checkpoints.restore(), not before")
        self.name, self._had_given_up = state["name"], state["has_given_up"]

    def scaled(self, losses: Any) -> Any:
        """Loss scaling: pass the result, a loss or a list of them, to `autograd.backward`.

        Only float16 needs it, where small gradients would underflow. `trainer.step` unscales them;
        after an overflow, all workers skip the step and lower the scale.
        """
        if self.name != "float16":
            return losses
        from mxnet.contrib import amp

        with autograd.record(), amp.scale_loss(losses, self._trainer) as scaled:
            return scaled

    def _choose(self, net: gluon.Block, sample: Any, asked: str, is_resumed: bool) -> str:
        why_not = functools.partial(
            self._why_not, net, sample if isinstance(sample, tuple) else (sample,)
        )
        if asked != "auto":
            if reason := why_not(asked, is_auto=False):
                raise TrainingError(f"cannot train in {asked} {reason}. Choose auto or float32.")
            return asked
        if not is_resumed:
            return "float32" if why_not("bfloat16", is_auto=True) else "bfloat16"
        earlier = self.name or "float32"
        if (reason := why_not(earlier, is_auto=False)) and self._job.is_leader:
            warn(f"this run goes on in float32, as it cannot use {earlier} {reason}")
        return "float32" if reason else earlier

    def _agree_on(self, precision: str) -> str:
        if precision == "auto":
            precision = environment.precision()
        asked = sorted(set(self._job.gather(str(precision))))
        if unknown := [name for name in asked if name not in PRECISIONS]:
            choices = ", ".join(PRECISIONS)
            raise TrainingError(f"unknown precision {unknown[0]!r}; choose from {choices}")
        if len(asked) > 1:
            raise TrainingError(f"the workers ask for different precisions: {', '.join(asked)}")
        return precision

    def _why_not(self, net: gluon.Block, sample: tuple[Any, ...], dtype: str, is_auto: bool) -> str:
        """Why the job should not use this dtype, or an empty string. With `is_auto`, it
        must also be faster than float32, and suit the inputs."""
        if dtype == "float32":
            return ""
        if reason := self._first_reason(_why_unsupported(self._device, dtype, is_auto)):
            return reason
        inputs = [
            x.as_in_context(self._device) if isinstance(x, nd.NDArray) else self._array(x)
            for x in sample
        ]
        if lost := self._first_reason(rounding.lost_input(inputs, dtype)):
            if self._job.is_leader:
                then = "This run stays in float32" if is_auto else rounding.CURE
                warn(f"{lost}, which {dtype} cannot resolve. {then}.")
            if is_auto:
                return lost
        try:
            seconds = autotune.seconds_in_32_and_16_bits(
                self._job.graph_router.record_calls(net, inputs), dtype
            )
        except autotune.Unfit as unfit:
            reason = f"in a trial of this network, {unfit}"
        if reason := self._first_reason(reason):
            return reason
        return "" if not is_auto or is_faster(self._job.gather(seconds)) else "with any gain"

    def _array(self, values: Any) -> nd.NDArray:
        array = nd.array(values, self._device)
        return array.as_np_ndarray() if mx.util.is_np_array() else array

    def _first_reason(self, own: str) -> str:
        where = f"on worker {self._job.rank} ({socket.gethostname()})"
        return next(filter(None, self._job.gather(own and f"{where}: {own}")), "")


def is_faster(seconds: list[tuple[float, float]]) -> bool:
    """Given each worker's time in 32 and in 16 bits. A step is as slow as its slowest worker."""
    in_32_bits, in_16_bits = map(max, zip(*seconds, strict=True))
    return bool(in_16_bits < MAX_TIME_RATIO * in_32_bits)


def _why_unsupported(device: mx.Context, dtype: str, must_be_native: bool) -> str:
    if device.device_type == "gpu":
        return "MXNet has no bfloat16 on a GPU" if dtype == "bfloat16" else ""
    if dtype == "float16":
        return "it needs a GPU, and this worker computes on the CPU"
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if "avx512bw" not in flags:
        return "its CPU has no AVX-512"
    return "it would be emulated" if must_be_native and "avx512_bf16" not in flags else ""
