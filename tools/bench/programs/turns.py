"""A worker's side of `bench/bursts.py`: it idles until it is told to take some steps."""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Mapping


def take_turns(kinds: Mapping[str, Callable[[int], object]]) -> None:
    """Each kind of step is a function of the step's number."""
    numbers = {name: itertools.count() for name in kinds}
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(os.environ["BURSTS"])
        lines = link.makefile("rw")
        print(json.dumps(list(kinds)), file=lines, flush=True)
        for name, steps in map(json.loads, lines):
            kinds[name](next(numbers[name]))  # brings the workers together, and fills the caches
            started = time.perf_counter()
            for _ in range(steps):
                kinds[name](next(numbers[name]))
            print(steps / (time.perf_counter() - started), file=lines, flush=True)
