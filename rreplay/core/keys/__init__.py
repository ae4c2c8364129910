"""The merge rule for one contended key."""
