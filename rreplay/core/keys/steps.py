"""What the mend rules are told, and what they answer."""

from collections.abc import Sequence
from typing import NamedTuple

from rreplay.core.effects import Kind, defused
from rreplay.core.frames import Command, Position, site_of
from rreplay.core.writes import Conflict, Floor, Write


class Moment(NamedTuple):
    shard: str  # `site/shard`
    now_ms: int
    stable: Position
    floor: Floor
    unsettled: int = 0  # keys here, and so about as many at the other sites

    def is_own(self, write: Write) -> bool:
        """Another shard of this site wrote the key before its slot came here."""
        return site_of(write.origin) == site_of(self.shard)

    def runnable(self, write: Write) -> Command:
        if write.command[0] == b"@hexpired":
            return [b"hdel", *write.command[1:]]
        if write.kind is Kind.PUSH:
            return list(write.command)  # a history may keep it on disk
        return write.command if self.is_own(write) else defused(write.command, self.now_ms)


class Step(NamedTuple):
    commands: Sequence[Command] = ()
    writes: Sequence[Write] = ()  # what those commands stand for
    note: Command | None = None  # read by the script, and added to this shard's own frame
    probe: Command | None = None  # reads what the next step needs
    waiting: bool = False  # for another site
    lost: Sequence[Conflict] = ()  # what it undoes


SETTLED = Step()
WAITING = Step(waiting=True)


def is_deadline(write: Write) -> bool:
    return write.name in (b"@expire", b"persist")
