"""The rules of replication. Nothing here does I/O or reads a clock."""
