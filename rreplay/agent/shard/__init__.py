"""One shard: its lease, its stream, and the loop that seals and applies."""
