"""Full sync, verification and repair."""
