"""Benchmarks. `python -m tools.bench --help` lists them, and docs/benchmarks.md says how to obtain the peers."""
