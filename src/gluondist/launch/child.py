"""One process of the job, as its agent sees it."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import socket
import subprocess
import threading
import time
from typing import IO, Callable

from .lines import LineSplitter
from .link import Message, in_background

STDOUT, STDERR = 1, 2
TAIL_LINES = 60
SHORTEST_SECRET = 8  # anything shorter would match ordinary text


class Child:
    """Starts the process, passes its output on, and reports how it ended."""

    def __init__(
        self,
        name: str,
        port: int,
        send: Callable[[Message], None],
        credits: threading.Semaphore,
        secret: str,
    ) -> None:
        self.name, self.port = name, port
        self.pid = 0
        self.has_joined = False
        self.has_exited = False
        self.last_active = 0.0
        self.pumps: list[threading.Thread] = []
        self._send, self._credits, self._secret = send, credits, secret
        self._tails: dict[int, collections.deque[str]] = {
            stream: collections.deque(maxlen=TAIL_LINES) for stream in (STDOUT, STDERR)
        }
        self._hooks: list[socket.socket] = []
        self._stacks: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        self._ended = threading.Event()

    def start(self, argv: list[str], env: dict[str, str], cores: list[int]) -> None:
        own_cores = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, cores or own_cores)  # this thread's, for the child to inherit
            process = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self._tails[STDERR].append(f"cannot run {argv[0]}: {error.strerror}")
            self._report_exit(127 if isinstance(error, FileNotFoundError) else 126)
            return
        finally:
            os.sched_setaffinity(0, own_cores)
        self.pid = process.pid
        self.pumps = [
            in_background(self._pump, process.stdout, STDOUT),
            in_background(self._pump, process.stderr, STDERR),
        ]
        in_background(self._wait, process)

    def join(self) -> None:
        if not self.has_joined:
            self.has_joined = True
            self._send({"type": "joined", "name": self.name})

    def listen_to_hook(self, hook: socket.socket) -> None:
        """Hear out a Python process that the start-up hook runs in."""
        self._hooks.append(hook)
        with contextlib.suppress(OSError), hook:
            while packet := hook.recv(1 << 16):
                message = json.loads(packet)
                if message["type"] == "stack":
                    self._stacks.put(message["lines"])
                    continue
                self.last_active = time.monotonic()
                if message["type"] == "joined":
                    self.join()
                elif message["type"] == "failing":
                    in_background(self._fail_soon, message["code"])
        self._hooks.remove(hook)

    def stack(self) -> list[str]:
        """Where the process's Python is now."""
        with contextlib.suppress(IndexError, OSError, queue.Empty):
            self._hooks[0].send(b"?")
            return self._stacks.get(timeout=1)
        return ["  (no stack: it has not imported MXNet, or is stopped)"]

    def _pump(self, pipe: IO[bytes], stream: int) -> None:
        splitter = LineSplitter()
        with pipe:
            while True:
                chunk = os.read(pipe.fileno(), 1 << 16)
                if lines := splitter.feed(chunk):
                    self._pass_on("".join(lines), stream)
                self.last_active = time.monotonic()
                if not chunk:
                    return

    def _pass_on(self, text: str, stream: int) -> None:
        if len(self._secret) >= SHORTEST_SECRET:
            text = text.replace(self._secret, "[secret]")
        self._tails[stream].extend(line[:500] for line in text.splitlines()[-TAIL_LINES:])
        # The launcher returns a credit for each message that it has printed. So a flood blocks
        # its author, and neither fills memory nor holds up news of a failure.
        while not self._credits.acquire(timeout=0.5):
            self.last_active = time.monotonic()
        self._send({"type": "output", "name": self.name, "stream": stream, "text": text})

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        code = process.wait()
        if code != 0:
            for pump in self.pumps:
                pump.join(0.2)  # for the traceback; a child of the process may hold the pipe open
        self._report_exit(code)
        if code != 0:
            self._ended.set()

    def _fail_soon(self, code: int) -> None:
        if not self._ended.wait(1.5):  # it is stuck, or a shell around it swallowed the code
            self._report_exit(code)

    def _report_exit(self, code: int) -> None:
        self.has_exited = True
        tail = list(self._tails[STDERR] or self._tails[STDOUT])
        self._send({"type": "exited", "name": self.name, "code": code, "tail": tail})
