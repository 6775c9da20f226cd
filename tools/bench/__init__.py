"""Benchmarks. `python -m tools.bench --help` lists them, and docs/internals/benchmarks.md explains them."""
