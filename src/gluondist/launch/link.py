"""The one protocol between the launcher and an agent: JSON objects, one a line.

It runs over pipes, ssh and TCP alike. Each step of the set-up is a question and an answer:

    survey -> facts      reserve -> ports      reach -> reached      start

Then the agent sends `output`, `joined`, `progress`, `exited` and, when asked, `stacks`.
Closing the link is the order to stop, so a launcher that dies gives that order too.
"""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from typing import IO, Any, Callable, Dict

Message = Dict[str, Any]

SECONDS_BETWEEN_PINGS = 2.0
SECONDS_UNTIL_LOST = 20.0


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


class Link:
    """One end. `deliver` gets each message, and a last one of type "closed"."""

    def __init__(
        self,
        reader: IO[bytes],
        writer: IO[bytes],
        deliver: Callable[[Message], object],
        crosses_network: bool,
    ) -> None:
        self.closed = threading.Event()
        self._crosses_network = crosses_network
        self._last_heard = time.monotonic()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writing = in_background(self._write, writer)
        in_background(self._read, reader, deliver)

    def send(self, message: Message) -> None:
        """Never blocks."""
        self._outbox.put(message)

    def close(self, wait: float = 0) -> None:
        """Send what is queued, then nothing more. The other end may still speak."""
        self._outbox.put(None)
        self._writing.join(wait)

    @property
    def is_silent(self) -> bool:
        """Whether the pings have stopped, which is all that a cut cable shows."""
        return self._crosses_network and time.monotonic() - self._last_heard > SECONDS_UNTIL_LOST

    def _write(self, writer: IO[bytes]) -> None:
        with contextlib.suppress(OSError), writer:
            while True:
                try:
                    message = self._outbox.get(timeout=SECONDS_BETWEEN_PINGS)
                except queue.Empty:
                    message = {"type": "ping"}
                if message is None:
                    return
                writer.write(json.dumps(message).encode() + b"\n")
                writer.flush()

    def _read(self, reader: IO[bytes], deliver: Callable[[Message], object]) -> None:
        with contextlib.suppress(OSError), reader:
            for line in reader:
                self._last_heard = time.monotonic()
                message = _parse(line)
                if message and message["type"] != "ping":
                    deliver(message)
        self.closed.set()
        deliver({"type": "closed"})


def _parse(line: bytes) -> Message | None:
    """None for anything else on the line, such as a greeting from a login script."""
    with contextlib.suppress(ValueError):
        return dict(json.loads(line[line.index(b'{"type": ') :]))
    return None
