"""Progress bars, for when a person is watching."""

from __future__ import annotations

import os
import sys
from typing import Any

WIDEST = 100


def bar_if_watched(**settings: Any) -> Any:
    """A tqdm bar with these settings, or None if the output goes to a log."""
    # Under the launcher stderr is a pipe, and this variable says that a terminal is behind it.
    columns = os.environ.get("GLUONDIST_COLUMNS", "")
    if not (columns.isdecimal() or sys.stderr.isatty()):
        return None
    from tqdm import tqdm

    return tqdm(ncols=min(int(columns) - 1, WIDEST) if columns.isdecimal() else None, **settings)
