"""Lets a failed worker die.

On its way out MXNet waits for the store's pending operations, which may need peers that will
never answer. So a worker that raised, or called `sys.exit(3)`, would stay alive for ever.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
from types import TracebackType
from typing import Any, Callable, NoReturn

SECONDS_TO_CLEAN_UP = 1.0


class FailureWatch:
    """Notices that the script has failed, before Python starts to shut down."""

    def __init__(self) -> None:
        self.report: Callable[[int], None] | None = None  # set once MXNet is imported
        self._pid = os.getpid()
        print_exception, plain_exit, failed = sys.excepthook, sys.exit, self._failed

        def excepthook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            print_exception(kind, error, trace)
            failed(1)

        class FailingExit(SystemExit):
            # Python has no hook for an uncaught SystemExit. But it then reads the code itself,
            # with no Python frame on the stack.
            def __getattribute__(self, name: str) -> Any:
                value = super().__getattribute__(name)
                if name == "code" and sys._getframe().f_back is None:
                    failed(value % 256 if isinstance(value, int) else 1)
                return value

        def exit_(status: Any = None) -> NoReturn:
            if status in (None, 0) or self.report is None:
                plain_exit(status)
            raise FailingExit(status)

        sys.excepthook, sys.exit = excepthook, exit_
        self._excepthook = excepthook

    def notice_missed_exception(self) -> None:
        """For use at exit, in case the script put an exception hook of its own in place of ours."""
        if sys.excepthook is not self._excepthook and hasattr(sys, "last_value"):
            self._failed(1)

    def _failed(self, code: int) -> None:
        if code and self.report and os.getpid() == self._pid:
            self.report(code)
            _thread.start_new_thread(_exit_soon, (code,))


def _exit_soon(code: int) -> None:
    time.sleep(SECONDS_TO_CLEAN_UP)  # for the script's own atexit handlers
    os._exit(code)
