"""Benchmarks: takeback beside its peers, in one run. Start them with `scripts/bench`."""
