"""Benchmarks of anypca against other implementations. See `python -m benchmarks --help`."""
