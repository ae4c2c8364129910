"""Which sites get a write, and when it counts as written."""
