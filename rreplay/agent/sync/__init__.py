"""Full sync, recovery, verification and repair, as they run between agents."""
