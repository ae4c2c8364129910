"""The parts of a history that only the rules for expiry and for queues use."""

from dataclasses import dataclass, field

from rreplay.core.keys.leftovers import Left
from rreplay.core.writes import Order, Write


@dataclass(slots=True)
class ExpiryState:
    outlived: bool = False  # another site's notice found a copy here that was not due
    held: list[Write] = field(default_factory=list)  # made on a copy that has expired here
    held_until_ms: int = 0
    doomed: Write | None = None  # the increment for which the agent set a deadline
    found_no_key: bool = False  # a remote deadline ran before the increment that it is for
    # For a client's renewal or increment, a list that starts with what had run, and how far.
    ran_before: dict[Order, tuple[list[Write], int]] = field(default_factory=dict)
    found: bytes = b""  # the deadline, as the script last found it
    tentative: tuple[int, bool] = (0, False)  # the length of the mend in flight, and `lacking` before it


@dataclass(slots=True)
class QueueState:
    in_step: bool = True  # a queue is in the order that its next pop expects
    astray: bool = False  # it skipped a pop or kept its own order, and no census has mended that
    said_astray: bool = False
    waiting_since_us: int = 0
    owes_census: bool = False
    owed: list[Write] = field(default_factory=list)  # moves and replacements whose element never arrived
    left: Left = field(default_factory=dict)  # of the pushes that a new start ran over
    trims: list[Write] = field(default_factory=list)  # of a stream, skipped and not yet made up for
    undone_until: Order = (0, "", 0)  # the last own write to a stream that was logged as undone
    conformed: Write | None = None
    depth: int = 0  # how much more of a long list the next census shows
    disordered: bool = False  # it failed to take a census's order, maybe deeper than later ones reach
    buried: int = 0  # the elements pushed by writes that were forgotten before the list settled

    def stray(self) -> None:
        self.astray, self.in_step = True, False
