"""The hybrid logical clock. The caller supplies the wall time."""


class HybridClock:
    """Microseconds that never run backwards and stay ahead of every timestamp observed.

    A lead learned from another site is kept as an offset, so that sites go on sharing one time
    while they are cut off from each other.
    """

    def __init__(self, max_skew_us: int) -> None:
        self.max_skew_us = max_skew_us
        self.lead_us = 0
        self._last_us = 0

    def now(self, wall_us: int) -> int:
        self._last_us = max(self._last_us + 1, wall_us + self.lead_us)
        return self._last_us

    def pass_own(self, timestamp_us: int) -> None:
        """Never repeat a timestamp that this site has used, however far ahead it is."""
        self._last_us = max(self._last_us, timestamp_us)

    def observe(self, timestamp_us: int, wall_us: int) -> bool:
        """Move past another site's timestamp, unless it is too far ahead to be believed."""
        if timestamp_us - wall_us > self.max_skew_us:
            return False
        self.lead_us = max(self.lead_us, timestamp_us - wall_us)
        self.pass_own(timestamp_us)
        return True
