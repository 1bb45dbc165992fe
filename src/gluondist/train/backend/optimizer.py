"""MXNet's private API for trainers and their optimizers."""

import copy
from collections import defaultdict
from collections.abc import Container, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from mxnet.optimizer import Optimizer


class Update(NamedTuple):
    """What a server must be told to update one parameter as a worker would."""

    learning_rate: float
    weight_decay: float
    number: int  # counted from 1


class LocalOptimizer:
    """The half of a `gluon.Trainer` that applies the optimizer. It never communicates."""

    def __init__(self, trainer: gluon.Trainer) -> None:
        self._trainer = trainer

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizer

    @property
    def parameters(self) -> list[gluon.Parameter]:
        """In the order of the indices by which the optimizer knows them."""
        return list(self._trainer._params)

    def reorder(self, parameters: list[gluon.Parameter]) -> None:
        self._trainer._params = parameters
        self.optimizer.param_dict = dict(enumerate(parameters))

    def update(
        self,
        parameters: Sequence[gluon.Parameter],
        batch_size: float,
        stand_ins: Container[gluon.Parameter] = (),
    ) -> None:
        """Update the copies on the first device, from that device's gradients.

        For each of `stand_ins`, the optimizer updates an array of one number instead.
        """
        chosen = set(parameters)
        updates = [
            (index, *_gradient_and_weight(parameter, parameter in stand_ins))
            for index, parameter in enumerate(self._trainer._params)
            if parameter in chosen
        ]
        self.optimizer.rescale_grad = self.gradient_scale / batch_size
        if updates:
            self._trainer._updaters[0](*map(list, zip(*updates, strict=True)))

    def update_and_record(
        self, parameters: Sequence[gluon.Parameter], batch_size: float, stand_ins: Container[Any]
    ) -> dict[gluon.Parameter, Update]:
        """`update`, which also tells what each parameter's update was like.

        A schedule may move on within a step, so each learning rate is noted as it is used.
        """
        optimizer, get_rates = self.optimizer, self.optimizer._get_lrs
        rates: dict[int, float] = defaultdict(float)  # AdaDelta asks for none

        def noting_rates(indices: list[int]) -> list[float]:
            rates.update(zip(indices, get_rates(indices), strict=True))
            return [rates[index] for index in indices]

        optimizer._get_lrs = noting_rates
        try:
            self.update(parameters, batch_size, stand_ins)
        finally:
            del optimizer._get_lrs
        counts, chosen = optimizer._index_update_count, set(parameters)
        return {
            parameter: Update(rates[index], optimizer._get_wd(index), counts[index])
            for index, parameter in enumerate(self.parameters)
            if parameter in chosen
        }

    def count_update(self, parameter: gluon.Parameter) -> Update:
        """Count an update that runs elsewhere."""
        optimizer, index = self.optimizer, self._trainer._params.index(parameter)
        optimizer._set_current_context(self._trainer._contexts[0].device_id)
        optimizer._update_count(index)
        count = optimizer._index_update_count[index]
        return Update(optimizer._get_lr(index), optimizer._get_wd(index), count)

    def states(self) -> tuple[dict[int, Any], dict[int, int]]:
        """Each parameter's state, such as its momentum, and how often it has been updated."""
        return self._trainer._updaters[0].states, self.optimizer._index_update_count

    def set_state(self, parameter: gluon.Parameter, state: Any) -> None:
        """With None, the optimizer creates it at the next update."""
        updater, index = self._trainer._updaters[0], self._trainer._params.index(parameter)
        updater.states[index], updater.states_synced[index] = state, True
        if state is None:
            del updater.states[index]

    def set_states(self, on_each_device: list[dict[int, Any]], counts: dict[int, int]) -> None:
        places = zip(self._trainer._updaters, self._trainer._contexts, on_each_device, strict=False)
        for updater, device, states in places:
            updater.states, updater.states_synced = states, dict.fromkeys(states, True)
            self.optimizer._all_index_update_counts[device.device_id] = dict(counts)
            self.optimizer._set_current_context(device.device_id)

    @property
    def gradient_scale(self) -> float:
        """The `rescale_grad` that the optimizer was made with, divided by AMP's loss scale."""
        return float(self._trainer._scale)

    @property
    def loss_scaler(self) -> Any:
        """AMP's, or None."""
        return getattr(self._trainer, "_amp_loss_scaler", None)

    @property
    def loss_scale(self) -> float:
        """The factor by which AMP has enlarged the gradients."""
        trainer = self._trainer
        return float(trainer._amp_original_scale / trainer._scale) if self.loss_scaler else 1.0

    def start_loss_scaler(self) -> None:
        """`amp.init_trainer` without `amp.init`, which patches every operator."""
        from mxnet.contrib.amp.loss_scaler import LossScaler

        if not self.loss_scaler:
            self._trainer._amp_loss_scaler = LossScaler()
            self._trainer._amp_original_scale = self._trainer._scale
            vars(self.loss_scaler).update(getattr(self._trainer, "_restored_loss_scaler", {}))

    def loss_scaler_state(self) -> dict[str, Any]:
        return dict(vars(self.loss_scaler)) if self.loss_scaler else {}

    def load_loss_scaler_state(self, state: dict[str, Any]) -> None:
        """It is kept for `start_loss_scaler`, which may come later."""
        self._trainer._restored_loss_scaler = state
        if self.loss_scaler:
            vars(self.loss_scaler).update(state)

    def adjust_loss_scale(self, is_finite: bool) -> None:
        gradient = nd.array([0 if is_finite else np.inf])
        self.loss_scaler.has_overflow([SimpleNamespace(_grad=[gradient])])

    def owns(self, parameter: gluon.Parameter) -> bool:
        """A parameter belongs to the last trainer that was made with it."""
        return trainer_of(parameter) is self._trainer


def _gradient_and_weight(parameter: gluon.Parameter, is_stand_in: bool) -> list[nd.NDArray]:
    weight = parameter.list_data()[0]
    return (
        [stand_in(weight), stand_in(weight)] if is_stand_in else [parameter.list_grad()[0], weight]
    )


def stand_in(array: nd.NDArray) -> nd.NDArray:
    """Like the array, but of one number."""
    ones = mx.np.ones if isinstance(array, mx.np.ndarray) else nd.ones
    return ones((1,) * array.ndim, ctx=array.context, dtype=array.dtype)


def update_counts(optimizer: Optimizer) -> list[Any]:
    """The dictionaries in which it counts each parameter's updates."""
    return [optimizer._index_update_count, optimizer._all_index_update_counts]


def forget_counts(optimizer: Optimizer) -> None:
    """For a copy whose state starts from zero, so that Adam corrects its bias again."""
    optimizer._all_index_update_counts, optimizer.begin_num_update = {0: {}}, 0
    optimizer._set_current_context(0)


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """A copy for a server, without what `set_next_update` supplies."""
    bare = copy.copy(optimizer)
    bare.lr_scheduler, bare.multi_precision = None, False
    bare.lr_mult, bare.wd_mult, bare.idx2name = {}, {}, {}
    return bare


def set_next_update(optimizer: Optimizer, learning_rate: float, decay: float, count: int) -> None:
    """Prepare the optimizer for update number `count` of the parameter with index 0."""
    optimizer.lr, optimizer.wd, optimizer.param_dict = learning_rate, decay, {}
    optimizer._index_update_count = {0: count - 1}


class _Link:
    """A parameter's link to our trainer. A copy or a pickle of the parameter gets None instead,
    since the trainer holds the job, which cannot be copied."""

    _kv_initialized = False  # all that Gluon asks of it

    def __init__(self, trainer: gluon.Trainer) -> None:
        self.trainer = trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def link_parameters(trainer: gluon.Trainer) -> None:
    for parameter in trainer._params:
        parameter._trainer = _Link(trainer)


def trainer_of(parameter: gluon.Parameter) -> gluon.Trainer | None:
    link = parameter._trainer
    return link.trainer if isinstance(link, _Link) else link


def requested_store(trainer: gluon.Trainer) -> Any:
    """The `kvstore` argument that a plain Gluon trainer was made with."""
    return trainer._kvstore_params["kvstore"]


def updates_on_store(trainer: gluon.Trainer) -> bool:
    """Whether a plain Gluon trainer keeps its optimizer's state in a kvstore."""
    if not trainer._kv_initialized:
        kvstore = requested_store(trainer)
        is_local = isinstance(kvstore, str) and "dist" not in kvstore
        if kvstore is None or (is_local and len(trainer._contexts) == 1):
            return False
        trainer._init_kvstore()
    return bool(trainer._update_on_kvstore)
