"""A launched process's line to the agent on its host."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from typing import Any


class Channel:
    """Sends news to the agent, tells it our stack when asked, and ends us when it is gone."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        self._socket.connect("\0" + os.environ["GLUONDIST_CHANNEL"])
        os.register_at_fork(after_in_child=self._socket.close)
        self.send(secret=os.environ["GLUONDIST_JOB_SECRET"], name=os.environ["GLUONDIST_PROCESS"])
        threading.Thread(target=self._listen, name="gluondist", daemon=True).start()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps(message).encode())

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while self._socket.recv(1):
                frame = sys._current_frames().get(threading.main_thread().ident or 0)
                stack = "".join(traceback.format_stack(frame, limit=30)) if frame else ""
                self.send(type="stack", lines=stack.splitlines() or ["  (shutting down)"])
        os.killpg(0, signal.SIGKILL)  # the agent gave us a process group of our own
