"""Measures the accuracy floors again, and writes them to floors.json.

    .venv/bin/python tests/nightly/measure_floors.py [--data digits] [CASE...]

A floor is the mean over the seeds less five standard deviations, and at least two points less:
five runs say little about a spread, and other processors round differently.
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.accuracy import CASES, FLOORS, check, run_case
from support.jobs import Job


def accuracy(case, data, seed):
    with tempfile.TemporaryDirectory() as folder:
        launch, run = partial(Job, cwd=folder), Path(folder, "run")
        result = run_case(launch, case, run, "--seed", seed, data=data, seconds=3600)
        check(result, case, floor=0)
        return round(result.summary["accuracy"], 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["cifar10", "digits"], default="cifar10")
    parser.add_argument("names", nargs="*", help="(default: all)")
    flags = parser.parse_args()
    by_name = {case.name: case for case in CASES}
    for name in flags.names or [case.name for case in CASES if not case.like]:
        values = [accuracy(by_name[name], flags.data, seed) for seed in range(1, 6)]
        floor = statistics.mean(values) - max(5 * statistics.stdev(values), 0.02)
        floors = json.loads(FLOORS.read_text()) if FLOORS.exists() else {}
        floors.setdefault(flags.data, {})[name] = {"floor": round(floor, 3), "seeds 1 to 5": values}
        FLOORS.write_text(json.dumps(floors, indent=2) + "\n")
        print(name, values, f"floor {floor:.3f}", flush=True)


if __name__ == "__main__":
    main()
