"""`--dry-run` and `gluondist doctor`: the checks and the plan, with nothing started or copied."""

from __future__ import annotations

import shlex
import sys
from typing import Sequence

from ..cluster.description import Host
from ..cluster.platforms import one_server_a_machine
from . import outcome, preflight
from .console import Console
from .job import Signals, outcome_of
from .nodes import Nodes
from .options import Options
from .outcome import Outcome
from .plan import describe, share_out
from .starters import Direct


def dry_run(options: Options) -> int:
    starter = Direct(options)
    prepared, ending = _check(starter, options)
    if ending.kind == "interrupted":
        return ending.exit_code
    prepared = prepared or preflight.guess(starter.shares, options)
    print(describe(prepared.plan, prepared.facts), flush=True)
    if ending.exit_code != 0:
        print(ending.text(), file=sys.stderr)
        print("gluondist: so the ranks, addresses and devices above are guesses", file=sys.stderr)
    return 0


def guessed_run(hosts: Sequence[Host], options: Options, starter: Sequence[str] = ()) -> int:
    """A dry run for nodes that someone else starts. It waits for none of them."""
    shares = share_out(one_server_a_machine(hosts), options.num_workers, options.num_servers)
    prepared = preflight.guess(shares, options)
    print(describe(prepared.plan, prepared.facts), flush=True)
    if starter:
        print(f"started by: {shlex.join(starter)}", flush=True)
    print(
        "gluondist: ranks, addresses and devices are settled when the nodes meet", file=sys.stderr
    )
    return 0


def doctor(options: Options) -> int:
    starter = Direct(options, thorough=True)
    prepared, ending = _check(starter, options)
    if prepared is None:
        print(ending.text(), file=sys.stderr)
        return ending.exit_code
    for share, facts in zip(starter.shares, prepared.facts):
        print(
            f"{share.host.label}: address {facts.address}, {facts.core_limit} cores, "
            f"{len(facts.gpus)} GPUs, MXNet {facts.mxnet or 'not checked'} ({facts.command[0]})"
        )
        for warning in facts.warnings:
            print(f"{share.host.label}: warning: {warning}")
    has_warnings = any(facts.warnings for facts in prepared.facts)
    print("see the warnings above" if has_warnings else "no problems found")
    return int(has_warnings)


def _check(starter: Direct, options: Options) -> tuple[preflight.Prepared | None, Outcome]:
    nodes, prepared = Nodes(Console()), None

    def check() -> Outcome:
        nonlocal prepared
        prepared = preflight.prepare(nodes, starter.connect(nodes), options)
        return outcome.FINISHED

    ending = outcome_of(check, Signals())
    nodes.stop()
    return prepared, ending
