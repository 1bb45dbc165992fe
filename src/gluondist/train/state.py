"""Takes the state of training out of MXNet as plain data, and puts it back."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
from mxnet import gluon, nd

from . import engine, replicas
from .errors import TrainingError
from .trainer import Trainer
from .twobit import TwoBit

State = dict[str, Any]


def weights_of(net: gluon.Block) -> State:
    named = engine.named_parameters(net).items()
    return {n: p.list_data()[0].asnumpy() for n, p in named if not engine.is_waiting_for_shape(p)}


def set_weights(net: gluon.Block, weights: State) -> None:
    named = engine.named_parameters(net)
    for name in sorted(named.keys() | weights.keys()):
        ours = tuple(named[name].shape or ()) if name in named else None
        theirs = weights[name].shape if name in weights else None
        if theirs is None and engine.is_waiting_for_shape(named[name]):
            continue  # a layer that has never been used
        fits = ours is not None and theirs is not None and len(ours) in (0, len(theirs))
        if not fits or any(
            a > 0 and a != b for a, b in zip(ours or (), theirs or (), strict=False)
        ):
            raise TrainingError(
                f"it holds a different model: {name} is {theirs or 'absent'} there "
                f"and {ours or 'absent'} here"
            )
    for name, values in weights.items():
        if engine.is_waiting_for_shape(named[name]):
            engine.finish_initializing(named[name], values.shape)
        named[name].set_data(nd.array(values, dtype=values.dtype))


def optimizer_of(trainer: gluon.Trainer) -> State:
    def plain(state: Any) -> Any:
        if isinstance(state, nd.NDArray):
            return {"values": state.asnumpy(), "stype": state.stype}
        return [plain(part) for part in state] if isinstance(state, (tuple, list)) else state

    states, counts = engine.optimizer_states(trainer)
    optimizer = trainer.optimizer
    return {
        "name": type(optimizer).__name__,
        "updates": optimizer.num_update,
        # The rate as set_learning_rate left it, and Nadam's running product.
        "scalars": {
            k: getattr(optimizer, k) for k in ("lr", "m_schedule") if hasattr(optimizer, k)
        },
        "states": [[index, counts.get(index, 0), plain(state)] for index, state in states.items()],
    }


def set_optimizer(trainer: gluon.Trainer, saved: State) -> None:
    def on(device: Any, state: Any) -> Any:
        if isinstance(state, dict):
            return nd.array(state["values"], device, state["values"].dtype).tostype(state["stype"])
        return tuple(on(device, part) for part in state) if isinstance(state, list) else state

    optimizer = trainer.optimizer
    if saved["name"] != type(optimizer).__name__:
        raise TrainingError(f"its optimizer is {saved['name']}, not {type(optimizer).__name__}")
    optimizer.num_update = saved["updates"]
    if not saved["states"]:  # they were on the servers
        optimizer.begin_num_update = saved["updates"]
    vars(optimizer).update(
        {k: saved["scalars"][k] for k in ("lr", "m_schedule") if k in saved["scalars"]}
    )
    engine.set_optimizer_states(
        trainer,
        lambda device: {index: on(device, state) for index, _, state in saved["states"]},
        {index: count for index, count, _ in saved["states"]},
    )


def worker_state_of(net: gluon.Block, trainer: gluon.Trainer | None) -> State:
    """What differs from worker to worker."""
    return {
        "statistics": {
            n: [c.asnumpy() for c in p.list_data()] for n, p in _statistics(net).items()
        },
        "two_bit": [[coder.residual, coder.levels] for coder in _coders(trainer)],
        "numpy_random": np.random.get_state(),
        "python_random": random.getstate(),
    }


def set_worker_state(
    net: gluon.Block, trainer: gluon.Trainer | None, workers: list[State], rank: int, size: int
) -> None:
    """With as many workers as were saved each gets its own. Otherwise they share alike."""
    own = workers[rank] if len(workers) == size else None
    for name, parameter in _statistics(net).items():
        copies = own["statistics"][name] if own else []
        if len(copies) != len(parameter.list_ctx()):
            mean = np.mean([c for worker in workers for c in worker["statistics"][name]], axis=0)
            copies = [mean] * len(parameter.list_ctx())
        for array, values in zip(parameter.list_data(), copies, strict=True):
            array[:] = values
    for index, coder in enumerate(_coders(trainer) if workers[0]["two_bit"] else []):
        if own:
            coder.residual, coder.levels = own["two_bit"][index]
        else:
            coder.residual = np.sum([w["two_bit"][index][0] for w in workers], axis=0) / size
    if own:
        np.random.set_state(tuple(own["numpy_random"]))
        version, numbers, gauss = own["python_random"]
        random.setstate((version, tuple(numbers), gauss))


def _statistics(net: gluon.Block) -> dict[str, gluon.Parameter]:
    named = engine.named_parameters(net).items()
    return {
        n: p for n, p in named if replicas.is_statistic(p) and not engine.is_waiting_for_shape(p)
    }


def _coders(trainer: gluon.Trainer | None) -> list[TwoBit]:
    if not (isinstance(trainer, Trainer) and trainer.compression == "2bit"):
        return []
    return [bucket.two_bit for bucket in trainer.buckets() if bucket.two_bit]
