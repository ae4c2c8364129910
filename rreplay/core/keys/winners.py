"""Which of one key's writes are ahead so far, and which lose to a concurrent one."""

from collections.abc import Iterator

from rreplay.core.effects import Cell, Kind
from rreplay.core.frames import Origin
from rreplay.core.keys.canonical import WHOLE, by_order
from rreplay.core.writes import Write


class Winners:
    __slots__ = ("assigned", "last", "overwrite")

    def __init__(self) -> None:
        self.overwrite: Write | None = None
        self.assigned: dict[tuple[str, Cell], Write] = {}  # by family and cell
        self.last: dict[Origin, Write] = {}

    def add(self, write: Write) -> None:
        self.last[write.origin] = write
        if write.kind in WHOLE:
            if not self.overwrite or self.overwrite.order < write.order:
                self.overwrite = write
        elif write.kind is Kind.ASSIGN and write.name != b"@hexpired":
            for cell in write.effect.cells(write.command):
                best = self.assigned.get((write.effect.family, cell))
                if not best or best.order < write.order:
                    self.assigned[write.effect.family, cell] = write

    def overwrote(self, write: Write) -> bool:
        return self.overwrite is not None and self.overwrite.order > write.order

    def losses(self, write: Write) -> Iterator[tuple[Write, Write]]:
        """Losers with their winners, once this write is added."""
        rivals = {self.overwrite.order: self.overwrite} if self.overwrite else {}
        for other in self.last.values():
            if write.kind in WHOLE or _clash_of_types(write, other):
                rivals[other.order] = other
        for cell in write.effect.cells(write.command):
            if assigned := self.assigned.get((write.effect.family, cell)):
                rivals[assigned.order] = assigned
        for rival in rivals.values():
            if write.concurrent(rival):
                earlier, later = sorted((write, rival), key=by_order)
                if is_shut_out(later, earlier):
                    yield later, earlier
                overrides = later.kind in WHOLE or (later.kind is Kind.ASSIGN and earlier.kind not in WHOLE)
                if overrides or _clash_of_types(earlier, later):
                    yield earlier, later


def is_shut_out(later: Write, earlier: Write) -> bool:
    """Whether the later write cannot run on what the earlier one leaves."""
    if later.name == b"@ltake" and earlier.kind in WHOLE:
        return bool(later.command[2][0].lower() == b"lset")
    if earlier.name != b"set":
        return False
    if later.name in (b"incr", b"incrby"):
        return not earlier.command[2].removeprefix(b"-").isdigit()
    return later.effect.family in ("hash", "set", "zset", "list", "stream")


def _clash_of_types(a: Write, b: Write) -> bool:
    if a.effect.family == b.effect.family:
        return False
    families = {a.effect.family, b.effect.family} - {"", "opaque"}
    return len(families) == 2 and not families <= {"string", "bits", "sketch"}
