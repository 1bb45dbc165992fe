"""Every use that training makes of MXNet's private API. MXNet is retired, so none will change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mxnet import gluon, nd


def barrier(store: Any) -> None:
    """Wait until every worker has finished all that it asked of the engine."""
    nd.waitall()
    store._barrier()


def named_parameters(net: gluon.Block) -> dict[str, gluon.Parameter]:
    """By their place in the network, such as "0.weight", which is the same in every process."""
    return dict(net._collect_params_with_prefix())


def has_sparse_weight(parameter: gluon.Parameter) -> bool:
    return bool(parameter._stype != "default")


def is_waiting_for_shape(parameter: gluon.Parameter) -> bool:
    return bool(parameter._deferred_init)


def finish_initializing(parameter: gluon.Parameter, shape: tuple[int, ...]) -> None:
    parameter.shape = shape
    parameter._finish_deferred_init()


def after_initializing(parameter: gluon.Parameter, then: Callable[[], None]) -> None:
    """Call `then` when the first forward pass has given `parameter` its values."""

    def finish() -> None:
        del parameter._finish_deferred_init  # back to the class's own
        parameter._finish_deferred_init()
        then()

    parameter._finish_deferred_init = finish


def has_new_gradient(weight: nd.NDArray) -> bool:
    return bool(weight._fresh_grad)


def mark_gradient(weight: nd.NDArray, is_new: bool) -> None:
    weight._fresh_grad = is_new


def optimizer_states(trainer: gluon.Trainer) -> tuple[dict[int, Any], dict[int, int]]:
    """Each parameter's state, such as its momentum, and how often it has been updated."""
    return trainer._updaters[0].states, trainer.optimizer._index_update_count


def set_optimizer_states(
    trainer: gluon.Trainer, make_states: Callable[[Any], dict[int, Any]], counts: dict[int, int]
) -> None:
    """`make_states(device)` returns a copy of the states for that device."""
    for updater, device in zip(trainer._updaters, trainer._contexts, strict=True):
        updater.states = make_states(device)
        updater.states_synced = dict.fromkeys(updater.states, True)
        trainer.optimizer._all_index_update_counts[device.device_id] = dict(counts)
        trainer.optimizer._set_current_context(device.device_id)


def updates_on_store(trainer: gluon.Trainer) -> bool:
    """Whether a plain Gluon trainer leaves its optimizer's state with a kvstore."""
    if not trainer._kv_initialized and len(trainer._contexts) == 1:
        kvstore = trainer._kvstore_params["kvstore"]
        if kvstore is None or (isinstance(kvstore, str) and "dist" not in kvstore):
            return False
    if not trainer._kv_initialized:
        trainer._init_kvstore()
    return bool(trainer._update_on_kvstore)


def gradient_scale(trainer: gluon.Trainer) -> float:
    """The `rescale_grad` that the optimizer was made with."""
    return float(trainer._scale)
