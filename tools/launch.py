#!/usr/bin/env python3
"""`gluondist launch`, straight from a checkout.

python tools/launch.py -n 2 examples/distributed_training/cifar10_dist.py
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"


def main() -> int:
    # A reader who forgot to activate .venv gets it anyway. One with an MXNet of their own keeps it.
    python = VENV / "bin" / "python"
    if not find_spec("mxnet") and python.exists() and Path(sys.prefix).resolve() != VENV.resolve():
        os.execv(python, [str(python), __file__, *sys.argv[1:]])
    sys.path[0] = str(ROOT / "src")
    from gluondist.launch.main import launch

    return launch(sys.argv[1:], prog="launch.py")


if __name__ == "__main__":
    sys.exit(main())
