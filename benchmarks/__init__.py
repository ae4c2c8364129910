"""rreplay beside Redis's own replication: `python -m benchmarks --help`."""
