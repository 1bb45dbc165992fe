"""Swaps in a block's 16-bit graph for its training passes. Inference stays in float32,
unless it is asked for a draft.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import mxnet as mx
from mxnet import autograd, gluon, nd

from ..backend import arrays, private_api
from ..backend.hooks import Hooks
from .graph_rewrite import in_16_bits
from .rounding import OutputWatch

Call = tuple[mx.sym.Symbol, list[nd.NDArray]]  # a graph, and its inputs with its parameters


class GraphRouter:
    """Nothing is stored in the blocks themselves, so they are copied and exported as usual."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._watches: WeakKeyDictionary[gluon.Block, OutputWatch | None] = WeakKeyDictionary()
        # Each block's compiled graph, which `hybridize` replaces, and the 16-bit version of it.
        self._rewritten: WeakKeyDictionary[gluon.Block, tuple[Any, Any]] = WeakKeyDictionary()
        self._have_plain_layouts: WeakSet[gluon.Block] = WeakSet()
        self._calls: list[Call] | None = None
        self._is_drafting = False

    def route(self, net: gluon.Block, watch: OutputWatch | None) -> None:
        """Train in the watch's dtype until it gives up. None leaves the network in float32."""
        if self._run not in self._hooks.around_graphs:
            self._hooks.around_graphs.append(self._run)
        for block in private_api.descendants(net):
            self._watches[block] = watch
            self._rewritten.pop(block, None)

    @contextlib.contextmanager
    def drafting(self, net: gluon.Block) -> Iterator[bool]:
        """Inference uses the 16-bit graphs too. It yields whether this network has any."""
        watch = self._watches.get(net)
        self._is_drafting = bool(watch and not watch.has_given_up)
        try:
            yield self._is_drafting
        finally:
            self._is_drafting = False

    def record_calls(self, net: gluon.Block, inputs: list[nd.NDArray]) -> list[Call]:
        """The graphs that the network runs on these inputs."""
        calls = self._calls = []
        try:
            with autograd.pause():
                net(*inputs)
        finally:
            self._calls = None
        return calls

    def _run(self, run_graph: Any, block: gluon.HybridBlock, *inputs: Any) -> Any:
        if self._calls is not None:
            self._calls.append(private_api.graph_and_inputs(block, *inputs))
        wants_16_bits = autograd.is_training() or self._is_drafting
        if not wants_16_bits:
            self._have_plain_layouts.clear()
        watch = self._watches.get(block)
        if not watch or watch.has_given_up or not wants_16_bits:
            return run_graph(block, *inputs)
        compiled = private_api.compiled_graph(block, *inputs)
        if block not in self._have_plain_layouts:  # inference in float32 reorders the filters
            self._have_plain_layouts.add(block)
            _restore_layouts(block)
        if self._rewritten.get(block, (None, None))[0] is not compiled:
            graph = in_16_bits(*private_api.graph_and_inputs(block, *inputs), watch.dtype)
            self._rewritten[block] = compiled, private_api.compile_like(block, graph)
        with private_api.running_instead(block, self._rewritten[block][1]):
            outputs = run_graph(block, *inputs)
        if autograd.is_training():
            watch.check(outputs)
        return outputs


def _restore_layouts(block: gluon.Block) -> None:
    """Undo the layout that inference gave the filters. A float32 training pass does so itself."""
    with autograd.pause():
        for parameter in block.collect_params().values():
            for weight in arrays.weights(parameter) if len(parameter.shape or ()) == 4 else ():
                private_api.restore_layout(weight)
