"""How a job ended, and the words and files that say so."""

from __future__ import annotations

import json
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Sequence

from .plan import Process

CANNOT_START = 2
TIMED_OUT = 124  # as timeout(1)
HOST_LOST = 255  # as ssh(1)


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    kind: str  # finished, failed, start-timeout, stall-timeout, host-lost, interrupted, not-started
    summary: str
    details: list[str] = field(default_factory=list)
    host: str | None = None
    role: str | None = None
    rank: int | None = None

    @property
    def is_worth_a_restart(self) -> bool:
        return self.kind in ("failed", "start-timeout", "stall-timeout", "host-lost")

    def text(self) -> str:
        """The details first, so that the last line on the screen names the cause."""
        return "\n".join([*self.details, f"gluondist: {self.summary}"])


class JobEnded(Exception):
    """Ends an attempt from wherever the launcher is, a signal handler included."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


FINISHED = Outcome(0, "finished", "the job finished")


def signal_name(number: int) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return known.get(number, f"signal {number}")


def interrupted(number: int) -> Outcome:
    return Outcome(128 + number, "interrupted", f"stopped by {signal_name(number)}")


def not_started(problems: Sequence[str]) -> Outcome:
    if len(problems) == 1:
        return Outcome(CANNOT_START, "not-started", problems[0])
    summary = f"{len(problems)} problems; nothing was started"
    return Outcome(CANNOT_START, "not-started", summary, list(problems))


def host_lost(host: str, reason: str) -> Outcome:
    return Outcome(HOST_LOST, "host-lost", f"lost the host {host}: {reason}", host=host)


def process_failed(process: Process, code: int, tail: list[str]) -> Outcome:
    how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    starts = [i for i, line in enumerate(tail) if line.startswith("Traceback (most recent")]
    if tail:
        heading = f"gluondist: the last output of {process.name} on {process.host}:"
        tail = [heading, *(f"    {line}" for line in tail[starts[0] if starts else -10 :])]
    summary = f"first failure: {process.name} on {process.host} {how}"
    exit_code = 128 - code if code < 0 else code
    return Outcome(exit_code, "failed", summary, tail, process.host, process.role, process.rank)


def write_report(folder: Path, attempts: Sequence[Outcome], seconds: float) -> None:
    report = {
        "format_version": 1,
        **asdict(attempts[-1]),
        "seconds": round(seconds, 3),
        "attempts": [asdict(attempt) for attempt in attempts],
    }
    unfinished = folder / "report.json.part"
    unfinished.write_text(json.dumps(report, indent=2) + "\n")
    unfinished.replace(folder / "report.json")
