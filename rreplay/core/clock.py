"""The hybrid logical clock. The caller supplies the wall time."""

from collections import deque

_SLEW = 4  # a lead that no wall clock has any more shrinks by a second in this many
_LONGEST_STEP_US = 2_000_000  # more is a jump of the wall clock, and no time that has passed
_READINGS = 5  # a heartbeat that was held up understates a lead


class HybridClock:
    """Microseconds that never run backwards and stay ahead of every timestamp observed.

    A lead learned from another site is kept as an offset, so that sites go on sharing one time
    while they are cut off from each other. Sites teach each other their leads, so every jump of a
    wall clock would add to them for good. Hence each gives up, at the same rate, what exceeds
    the lead of the fastest wall clock.
    """

    def __init__(self, max_skew_us: int) -> None:
        self.max_skew_us = max_skew_us
        self.lead_us = 0
        self._last_us = self._slewed_at_us = 0
        self._readings: deque[int] = deque(maxlen=_READINGS)
        self._fastest_us: int | None = None

    def now(self, wall_us: int) -> int:
        self._slew(wall_us)
        self._last_us = max(self._last_us + 1, wall_us + self.lead_us)
        return self._last_us

    def pass_own(self, timestamp_us: int) -> None:
        """Never repeat a timestamp that this site has used, however far ahead it is."""
        self._last_us = max(self._last_us, timestamp_us)

    def observe(self, timestamp_us: int, wall_us: int) -> bool:
        """Move past another site's timestamp, unless it is too far ahead to be believed."""
        if timestamp_us - wall_us > self.max_skew_us:
            return False
        self._slew(wall_us)
        self.lead_us = max(self.lead_us, timestamp_us - wall_us)
        self.pass_own(timestamp_us)
        return True

    def follow(self, fastest_us: int, of_every_site: bool, wall_us: int) -> None:
        """A reading, about once a second, of how far the fastest wall clock is ahead of this one."""
        self._slew(wall_us)
        self._readings.append(fastest_us if of_every_site else max(fastest_us, self._fastest_us or 0))
        self._fastest_us = max(self._readings)
        self.lead_us = max(self.lead_us, fastest_us)

    def _slew(self, wall_us: int) -> None:
        passed_us = wall_us - self._slewed_at_us
        if not 0 <= passed_us <= _LONGEST_STEP_US:
            self._slewed_at_us = wall_us
        elif step_us := passed_us // _SLEW:
            self._slewed_at_us += step_us * _SLEW
            if self._fastest_us is not None and self.lead_us > self._fastest_us:
                self.lead_us = max(self._fastest_us, self.lead_us - step_us)
