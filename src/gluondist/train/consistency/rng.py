"""Gives each worker its own dropout masks and noise, and keeps other random draws the same on all.

MXNet has one random generator, which starts in the same state in every process. We leave it so
until training first draws noise, and then *split* it: each worker is seeded differently.
Initializers and shuffles must still agree after that, so each of those runs under a shared seed.
"""

import contextlib
import ctypes
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

from ... import patches
from ..backend import private_api
from ..backend.hooks import Hooks
from ..comm.group import Group

# MXNet's random operators
SHUFFLE = re.compile(r"(_np[ix]?)?_?shuffle")
DROPOUT = re.compile(r"Dropout|_npx_dropout|RNN|_npx_rnn")  # they draw in training, if p is above 0
NOISE = re.compile(
    r"(.*_)?random_(?!pdf).*|_?sample_.*|uniform|normal|_npi_(bernoulli|choice|exponential|gamma"
    r"|gumbel|logistic|multinomial|normal|pareto|rayleigh|uniform|uniform_n|weibull)"
)


class RandomStreams:
    """Attributes:
    early_lengths: those of the arrays of noise that were drawn before the first step.
    run_seed: the last that `reseed` was given in this run.
    """

    def __init__(self, group: Group, hooks: Hooks) -> None:
        self._offset = (group.rank - group.leader) % group.size
        self._has_trainer = self._is_training = self._is_paused = False
        self._shared_seed: int | None = None  # None until the generator is split
        self._random_nodes: WeakKeyDictionary[gluon.Block, list[Any]] = WeakKeyDictionary()
        self.early_lengths: set[int] = set()
        self.run_seed: int | None = None
        self._trainers_of_runs: WeakSet[gluon.Trainer] = WeakSet()
        if group.size > 1:
            patches.wrap(private_api.LIBRARY, "MXRandomSeed", self._on_seed)
            patches.wrap(private_api.LIBRARY, "MXRandomSeedContext", self._on_seed)
            patches.wrap(mx.init.Initializer, "__call__", self._with_shared_seed)
            private_api.wrap_operators(_is_random, self._on_operator)
            hooks.around_graphs.append(self._on_graph)
            self._seed_cudnn(0)

    def start_training(self) -> None:
        """From here on, noise is each worker's own."""
        self._has_trainer = self._is_training = True

    def note_run(self, trainers: Collection[gluon.Trainer]) -> None:
        """Checkpoints of new trainers begin a new run. Others, as of a best model, share a seed."""
        known = self._trainers_of_runs
        if not known or (trainers and known.isdisjoint(trainers)):
            self.run_seed = None
        known.update(trainers)

    def reseed(self, seed: int, step: int) -> None:
        """Start again, from numbers that are the same on all workers."""
        self.run_seed = seed
        _seed(seed, step)
        self.start_training()

    def split(self) -> None:
        """Noise is about to be drawn. The leader keeps the generator of a single process."""
        if self._shared_seed is None and not self._is_paused:
            with self._paused():
                drawn = draw_seed()
                if self._offset:
                    _seed(drawn, self._offset)
            self._shared_seed = drawn

    def _seed_cudnn(self, seed: int) -> None:
        """cuDNN's dropout takes its seed from C's `rand`, which `mx.random.seed` does not reach."""
        own = np.random.SeedSequence([seed % 2**32, self._offset]).generate_state(1)[0]
        ctypes.CDLL(None).srand(ctypes.c_uint(own))

    def _on_seed(self, seed: Any, *args: Any) -> Any:
        self._seed_cudnn(args[0].value)
        if not self._is_paused:  # the script may be about to make new data, or another network
            self._shared_seed, self._is_training = None, False
        return seed(*args)

    def _on_operator(self, name: str, settings: Mapping[str, str], run: Callable[[], Any]) -> Any:
        if SHUFFLE.fullmatch(name) and not autograd.is_recording():
            return self._with_shared_seed(run)
        if self._draws_noise(name, settings):
            self.split()
            length = re.search(r"\d+", settings.get("shape") or settings.get("size") or "")
            if length and not autograd.is_recording() and len(self.early_lengths) < 100:
                self.early_lengths.add(int(length[0]))
        return run()

    def _on_graph(self, run: Any, block: gluon.HybridBlock, *inputs: Any) -> Any:
        """A hybridized block runs its operators in C++, so we look for them in its graph."""
        if self._shared_seed is None and self._has_trainer:
            if block not in self._random_nodes:
                nodes = json.loads(private_api.graph_of(block, *inputs).tojson())["nodes"]
                self._random_nodes[block] = [node for node in nodes if _is_random(node["op"])]
            if any(
                self._draws_noise(n["op"], n.get("attrs", {})) for n in self._random_nodes[block]
            ):
                self.split()
        return run(block, *inputs)

    def _draws_noise(self, name: str, settings: Mapping[str, str]) -> bool:
        if self._is_paused or not self._has_trainer:
            return False
        if DROPOUT.fullmatch(name):
            is_on = autograd.is_training() or settings.get("mode") == "always"
            return is_on and float(settings.get("p", 0.5 if "dropout" in name.lower() else 0)) > 0
        return self._is_training or autograd.is_recording()

    def _with_shared_seed(self, draw: Callable[..., Any], *args: Any) -> Any:
        seed = None if self._is_paused else self._shared_seed
        with self._paused():
            if seed is None:
                return draw(*args)
            self._shared_seed = _seed(seed)
            try:
                return draw(*args)
            finally:
                _seed(seed, self._offset + 1)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Our own seeds and draws must not be taken for the script's."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before


def _is_random(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (SHUFFLE, DROPOUT, NOISE))


def _seed(*numbers: int) -> int:
    seed = int(np.random.SeedSequence([*numbers, len(numbers)]).generate_state(1)[0] >> 1)
    mx.random.seed(seed)
    return seed


def draw_seed() -> int:
    with autograd.pause():
        return int(nd.random.randint(0, 2**31 - 1, shape=(1,), ctx=mx.cpu()).asscalar())
