"""Warns of a setting that was changed in a hybridized block, whose compiled graph ignores it.

A resumed run compiles the graph anew, with the restored setting, and so would train differently.
"""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from mxnet import gluon

from ...backend import private_api
from ...backend.hooks import Hooks
from ...errors import warn


class StaleGraphs:
    def __init__(self, hooks: Hooks, blocks: Collection[gluon.Block]) -> None:
        self._hooks, self._blocks = hooks, WeakSet(blocks)
        # Each block's graph, and the settings with which it first ran.
        self._compiled: WeakKeyDictionary[gluon.Block, tuple[Any, Any]] = WeakKeyDictionary()
        hooks.around_graphs.append(self._note_graph)

    def check(self) -> None:
        for block, (graph, then) in list(self._compiled.items()):
            now = _settings(block) if private_api.cached_graph(block) is graph else then
            if changed := [name for name in then if now.get(name) != then[name]]:
                warn(
                    f"{changed[0]} has changed, but the hybridized network still computes with "
                    f"{then[changed[0]]}. A resumed run would use the new value, and so differ "
                    "from this one. Call net.hybridize() after each such change."
                )
                self.close()
                return

    def close(self) -> None:
        self._compiled.clear()
        if self._note_graph in self._hooks.around_graphs:
            self._hooks.around_graphs.remove(self._note_graph)

    def _note_graph(self, run: Any, block: gluon.HybridBlock, *inputs: Any) -> Any:
        outputs = run(block, *inputs)
        graph = private_api.cached_graph(block)
        if block in self._blocks and self._compiled.get(block, (None,))[0] is not graph:
            self._compiled[block] = graph, _settings(block)
        return outputs


def _settings(root: gluon.Block) -> dict[str, str]:
    """The plain attributes that each layer's `hybrid_forward` mentions."""
    found = {}
    for block in private_api.descendants(root):
        code = getattr(getattr(block, "hybrid_forward", None), "__code__", None)
        for name, value in private_api.block_attributes(block).items():
            is_read = name == "BatchNorm momentum" or name in getattr(code, "co_names", ())
            if is_read and isinstance(value, int | float | str | np.generic):
                found[f"{block.name}.{name}"] = str(value)
    return found
