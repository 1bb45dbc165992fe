"""A job from start to end: its attempts, its signals and its last words."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path
from typing import Callable, Iterator

from ..cluster.description import ClusterError
from . import outcome, preflight
from .console import Console
from .nodes import Nodes
from .options import Options
from .outcome import JobEnded, Outcome
from .plan import headline
from .starters import Starter
from .supervise import Supervisor

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """Turns the first stop signal into JobEnded, but never in the middle of a clean-up."""

    def __init__(self) -> None:
        self.ending: Outcome | None = None
        self._may_raise = False
        for number in STOP_SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        self.ending = self.ending or outcome.interrupted(number)
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self.ending and self._may_raise:
            self._may_raise = False
            raise JobEnded(self.ending)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._may_raise = True
        try:
            self._raise_if_due()
            yield
        finally:
            self._may_raise = False


def outcome_of(work: Callable[[], Outcome], signals: Signals) -> Outcome:
    try:
        with signals.allowed():
            return work()
    except JobEnded as ended:
        return ended.outcome
    except ClusterError as error:
        return outcome.not_started(str(error).splitlines())


def new_log_folder(log_dir: Path | None) -> Path | None:
    """The next free attempt-N, so that no earlier log is lost."""
    if log_dir is None:
        return None
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (log_dir / f"attempt-{number}").mkdir()
                break
    except OSError as error:
        raise ClusterError(f"cannot keep logs in {log_dir}: {error.strerror}") from None
    return log_dir / f"attempt-{number}"


class Job:
    def __init__(self, options: Options, starter: Starter, console: Console) -> None:
        self.options, self.starter, self.console = options, starter, console
        self.attempts: list[Outcome] = []
        self.signals = Signals()
        self.id = os.urandom(8).hex()

    def run(self) -> int:
        started = time.monotonic()
        while self._attempt():
            restart = f"restart {len(self.attempts)} of {self.options.max_restarts}"
            self.console.say(f"{self.attempts[-1].text()}\ngluondist: {restart}")
        return finish(self.attempts, started, self.options, self.console, self.signals)

    def _attempt(self) -> bool:
        """Run the job once. Returns whether to run it again."""
        nodes = Nodes(self.console)
        ending = outcome_of(lambda: self._start_and_watch(nodes), self.signals)
        # Once the job has run, a host that fails its checks may only be slow to come back.
        is_passing = ending.kind == "not-started" and bool(self.attempts)
        self.attempts.append(ending)
        again = len(self.attempts) <= self.options.max_restarts
        again &= ending.is_worth_a_restart or is_passing
        self.starter.disconnect(nodes, ending, again)
        if again and is_passing:
            time.sleep(2)
        return again

    def _start_and_watch(self, nodes: Nodes) -> Outcome:
        self.console.log_folder = new_log_folder(self.options.log_dir)
        prepared = preflight.prepare(nodes, self.starter.connect(nodes), self.options)
        for node, facts in zip(nodes.all, prepared.facts):
            for warning in facts.warnings:
                self.console.say(f"gluondist: warning: {node.host.label}: {warning}")
        # Only once: a second copy could put old results over the job's own.
        if self.options.sync_dst_dir and not self.attempts:
            preflight.sync(nodes, prepared.facts, self.options)
        self.console.say(f"gluondist: starting {headline(prepared.plan)}")
        env = {"GLUONDIST_JOB": self.id, "GLUONDIST_ATTEMPT": str(len(self.attempts))}
        return Supervisor(prepared.plan, nodes, self.options).run(self.console, env)


def finish(
    attempts: list[Outcome], started: float, options: Options, console: Console, signals: Signals
) -> int:
    """Write the report, say the last words, and return the exit code."""
    ending = attempts[-1]
    if options.log_dir:
        try:
            outcome.write_report(options.log_dir, attempts, time.monotonic() - started)
        except OSError as error:
            console.say(f"gluondist: no report in {options.log_dir}: {error.strerror}")
    if ending.exit_code != 0:
        console.say(ending.text())
        console.flush(patience=1)
        return ending.exit_code
    with contextlib.suppress(JobEnded), signals.allowed():
        console.flush(patience=float("inf"))  # a slow reader, such as a pager, gets it all
    return 0
