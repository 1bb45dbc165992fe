"""Starts a plan, and decides when and why the job is over."""

from __future__ import annotations

import signal
import time
from dataclasses import asdict
from typing import Sequence

from . import outcome
from .console import Console
from .link import Message
from .nodes import Node, Nodes
from .options import Options
from .outcome import TIMED_OUT, Outcome
from .plan import Process

SECONDS_FOR_LATE_NEWS = 2.0


class Supervisor:
    def __init__(self, plan: Sequence[Process], nodes: Nodes, options: Options) -> None:
        self.plan = {process.name: process for process in plan}
        self.nodes, self.options = nodes, options
        self.workers = {process.name for process in plan if process.role == "worker"}
        self.unjoined = set(self.plan) if "scheduler" in self.plan else set()
        self.finished: dict[str, float] = {}
        self.started = self.last_progress = time.monotonic()

    def run(self, console: Console, env: dict[str, str]) -> Outcome:
        """`env` is for every process, on top of the plan's."""
        for index, node in enumerate(self.nodes.all):
            share = [{**asdict(p), "name": p.name} for p in self.plan.values() if p.node == index]
            node.link.send({"type": "start", "processes": share, "env": env})
        while not self.workers <= self.finished.keys():
            if console.is_broken:
                return outcome.interrupted(signal.SIGPIPE)
            before = time.monotonic()
            sender, message = self.nodes.receive()
            if time.monotonic() - before > 1:  # we were suspended: the job did not stall
                self.last_progress = time.monotonic()
            ending = (sender and self.hear(sender, message)) or self.check_clocks()
            if ending:
                return ending
        return outcome.FINISHED

    def hear(self, node: Node, message: Message) -> Outcome | None:
        self.last_progress = time.monotonic()
        if message["type"] == "closed":
            return outcome.host_lost(node.host.label, node.why_lost())
        if message["type"] == "joined":
            self.unjoined.discard(message["name"])
        elif message["type"] == "exited":
            process = self.plan[message["name"]]
            if message["code"] != 0:
                return outcome.process_failed(process, message["code"], message["tail"])
            self.finished[process.name] = time.monotonic()
        return None

    def check_clocks(self) -> Outcome | None:
        now = time.monotonic()
        if not self.unjoined:
            return self.stalled() if now - self.last_progress > self.options.stall_timeout else None
        if now - self.started > self.options.start_timeout:
            return self.never_joined(
                self.unjoined, f"did not join in {self.options.start_timeout:g} s"
            )
        left = {n for n in self.unjoined if now - self.finished.get(n, now) > SECONDS_FOR_LATE_NEWS}
        if left and self.workers - self.unjoined - self.finished.keys():
            return self.never_joined(left, "exited without joining, while others wait")
        return None

    def never_joined(self, names: set[str], how: str) -> Outcome:
        missing = [process for process in self.plan.values() if process.name in names]
        listing = ", ".join(f"{process.name} on {process.host}" for process in missing)
        details = self.stacks(names - self.finished.keys())
        if self.workers <= self.unjoined:
            details.append("gluondist: if the script uses no distributed kvstore, pass -s 0")
        first = missing[0]
        return Outcome(
            TIMED_OUT,
            "start-timeout",
            f"{listing} {how}",
            details,
            first.host,
            first.role,
            first.rank,
        )

    def stalled(self) -> Outcome:
        summary = (
            f"no worker made progress for {self.options.stall_timeout:g} s. "
            "Do all workers take the same number of steps?"
        )
        return Outcome(TIMED_OUT, "stall-timeout", summary, self.stacks(self.workers))

    def stacks(self, names: set[str]) -> list[str]:
        question = {"type": "stacks", "names": sorted(names - self.finished.keys())}
        stacks: dict[str, list[str]] = {}
        for _, answer in self.nodes.ask(dict.fromkeys(self.nodes.all, question), "stacks", 2):
            stacks.update(answer["stacks"] if answer else {})
        lines = []
        for name, process in self.plan.items():
            if name in names:
                state = "has finished" if name in self.finished else "is at:"
                lines += [f"gluondist: {name} on {process.host} {state}", *stacks.get(name, [])]
        return lines
