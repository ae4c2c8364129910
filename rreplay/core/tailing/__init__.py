"""From Redis's replication stream to this shard's frames."""
