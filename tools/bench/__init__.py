"""The benchmark's parts. `tools/benchmark.py` runs them."""
