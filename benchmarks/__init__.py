"""Benchmarks. Each is a package to run with `python -m`."""
