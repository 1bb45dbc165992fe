"""Keeps `import mxnet` from loading large packages that it hardly uses.

Where scikit-learn, SciPy, pandas and OpenCV are installed, they more than double the import's
time and memory, and every worker pays. So they are hidden during it, and load on first use.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from importlib.util import find_spec
from typing import Any, Iterator

# Each package, and the names under which MXNet keeps it.
EXTRAS = {
    "scipy.stats": ["mxnet.contrib.quantization.stats", "mxnet.test_utils.ss"],
    "cv2": ["mxnet.image.image.cv2", "mxnet.recordio.cv2"],
    "pandas": ["mxnet.notebook.callback.pd"],
    "sklearn": [],  # only a base class for the deprecated FeedForward, which does without
}


class LoadedOnFirstUse:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    hidden = [name for name in EXTRAS if name not in sys.modules and find_spec(name.split(".")[0])]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type] # None means "not found"
    was_collecting = gc.isenabled()
    gc.disable()  # the import makes many thousands of functions and no garbage
    try:
        yield
    finally:
        gc.freeze()  # so later collections, and the one at exit, need not look at them either
        if was_collecting:
            gc.enable()
        for name in hidden:
            del sys.modules[name]
    for name in hidden:
        for place in EXTRAS[name]:
            module, _, attribute = place.rpartition(".")
            if module in sys.modules:
                setattr(sys.modules[module], attribute, LoadedOnFirstUse(name))
