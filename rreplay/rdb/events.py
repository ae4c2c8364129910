"""What the reader finds in an RDB. Deadlines are Unix times in milliseconds, and may have passed."""

import msgspec

from rreplay.rdb.commands import Command, part_commands
from rreplay.rdb.dialect import Dialect
from rreplay.rdb.errors import RdbError
from rreplay.rdb.parts import Part


class _Event(msgspec.Struct, array_like=True, tag=True):
    pass


class Aux(_Event):
    """A note about the file, such as repl-id, repl-offset or repl-stream-db."""

    name: bytes
    value: bytes


class Function(_Event):
    """A library's source, as FUNCTION LOAD takes it."""

    code: bytes


class ModuleAux(_Event):
    """A module stored state outside the keys, such as a search index's definition. No command loads it."""

    module: str


class SlotImport(_Event):
    """Valkey was importing these ranges of slots, ends included, so their keys here may not be all."""

    ranges: list[tuple[int, int]]


class Keys(_Event):
    """Whole keys of one database: (key, value, deadline) of strings and (key, body, deadline) of the rest."""

    db: int
    rdb_version: int
    strings: list[tuple[bytes, bytes, int | None]]
    bodies: list[tuple[bytes, bytes, int | None]]


class Extent(msgspec.Struct, array_like=True, frozen=True):
    """Where a value lies in its file. With the type byte before them, those bytes are its body."""

    rdb_version: int
    type_byte: int
    start: int
    size: int


class Piece(_Event):
    """A part of a big key. The pieces of one key come in order, with nothing between them."""

    db: int
    key: bytes
    deadline_ms: int | None
    type_name: str
    part: Part
    first: bool
    last: bool
    extent: Extent | None = None  # with the last, unless the value leans on other parts of the file

    def commands(self, staging_key: bytes, dialect: Dialect) -> list[Command]:
        """Append this piece to `staging_key`. The first piece clears what an earlier attempt left there."""
        try:
            commands = part_commands(staging_key, self.part, dialect)
        except RdbError as error:
            raise error.about(self.key, self.type_name) from None
        return [[b"unlink", staging_key], *commands] if self.first else commands


class End(_Event):
    """The file is complete. `checked` is false when its server wrote no checksum."""

    checked: bool


Event = Aux | Function | ModuleAux | SlotImport | Keys | Piece | End
