"""The launcher's entry points."""

from __future__ import annotations

import sys
from typing import Callable, Sequence

from ..cluster.description import ClusterError
from . import checkup, outcome
from .console import Console
from .job import Job
from .options import Options, parse_options
from .starters import Direct


def launch(argv: Sequence[str], prog: str = "gluondist launch") -> int:
    """Run a job as the command line describes it, and return its exit code."""
    return _with_plain_errors(_launch, parse_options(argv, prog))


def doctor(argv: Sequence[str], prog: str = "gluondist doctor") -> int:
    """Run the launcher's checks alone."""
    return _with_plain_errors(checkup.doctor, parse_options(argv, prog, ["python"]))


def _launch(options: Options) -> int:
    if options.dry_run:
        return checkup.dry_run(options)
    return Job(options, Direct(options), Console()).run()


def _with_plain_errors(run: Callable[[Options], int], options: Options) -> int:
    try:
        return run(options)
    except ClusterError as error:
        print(outcome.not_started(str(error).splitlines()).text(), file=sys.stderr)
        return outcome.CANNOT_START
