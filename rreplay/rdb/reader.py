"""A streaming reader of RDB files: bytes in, events out.

Memory does not grow with the file or with a collection. What is held whole is one element, one compressed
string, one module value, and one group's pending ids. The checksum comes last, so until `End` the events
are only known to be well formed.
"""

import re
from collections.abc import Generator, Iterator

from rreplay.rdb import formats, walks
from rreplay.rdb.cursor import MAX_STRING_BYTES, Cursor, crc64
from rreplay.rdb.dialect import FIRST_VALKEY_RDB_VERSION
from rreplay.rdb.errors import RdbError, damaged
from rreplay.rdb.events import Aux, End, Event, Extent, Function, Keys, ModuleAux, Piece, SlotImport
from rreplay.rdb.parts import ModuleBytes
from rreplay.rdb.small import FIRST_OPCODE, SMALL_BYTES, small_body, take_small_keys

# Events, and None whenever more data is needed.
Steps = Generator[Event | None, None, None]

_HASH_TEMPLATE, _SLOT_IMPORT, _SLOT_INFO, _FUNCTION, _MODULE_AUX, _IDLE = 242, 243, 244, 245, 247, 248
_FREQUENCY, _AUX, _RESIZE, _DEADLINE_MS, _DEADLINE_S, _SELECT, _END = range(249, 256)
_FIRST_VERSION_WITH_CHECKSUM = 5


class RdbReader:
    """Give `feed` the bytes from the magic word on, and take the events that it returns each time.

    After `End`, `finished` is true, and any further bytes are ignored.
    """

    def __init__(self) -> None:
        self.rdb_version = 0
        self.finished = False
        self._cursor = Cursor(b"")
        self._arrived: list[bytes] = []
        self._arrived_bytes = 0
        self._passed = 0  # bytes before the cursor's data
        self._checksum = 0
        self._db = 0
        self._deadline_ms: int | None = None
        self._key: bytes | None = None
        self._type_name: str | None = None
        self._templates: dict[int, list[bytes]] = {}
        self._error: RdbError | None = None
        self._waiting = True
        self._steps = self._file()

    def feed(self, data: bytes) -> Iterator[Event]:
        """Events are made as they are taken. Any that are left come first from the next call."""
        self._arrived.append(bytes(data))
        self._arrived_bytes += len(data)
        return self._events()

    def close(self) -> None:
        """The input has ended and its events were taken. Raises unless the file was complete."""
        if not self.finished:
            raise self._error or damaged("the file is cut short").about(self._key, self._type_name)

    def _events(self) -> Iterator[Event]:
        if self._error:
            raise self._error
        while not self.finished and (not self._waiting or self._refill()):
            try:
                event = next(self._steps)
            except RdbError as error:
                self._error = error.about(self._key, self._type_name)
                raise self._error from None
            self._waiting = event is None
            if event is not None:
                yield event

    def _refill(self) -> bool:
        """Swap the bytes that were read for those that arrived, once these are enough for another try."""
        cursor = self._cursor
        if not self._arrived_bytes or len(cursor.data) + self._arrived_bytes < cursor.need:
            return False
        self._checksum = self._checksum_so_far()
        self._passed += cursor.position
        cursor.data = b"".join([cursor.data[cursor.position :], *self._arrived])
        cursor.position = cursor.need = self._arrived_bytes = 0
        self._arrived.clear()
        return True

    def _checksum_so_far(self) -> int:
        read = memoryview(self._cursor.data)[: self._cursor.position]
        return crc64(read, self._checksum) if read else self._checksum

    def _file(self) -> Steps:
        cursor = self._cursor
        header = yield from cursor.wait(lambda at: at.take(9))
        if not (match := re.fullmatch(rb"REDIS(00[0-7]\d)|VALKEY(0[89]\d|[1-9]\d\d)", header)):
            raise RdbError(f"not an RDB of Redis or Valkey: it starts with {header!r}")
        self.rdb_version = int(match[1] or match[2])
        while True:
            batch = Keys(self._db, self.rdb_version, [], [])
            self._deadline_ms = take_small_keys(cursor, batch, self._deadline_ms, self._templates)
            if batch.strings or batch.bodies:
                yield batch
                continue
            first = yield from cursor.wait(Cursor.byte)
            if first == _END:
                break
            yield from self._opcode(first) if first >= FIRST_OPCODE else self._one_key(first)
        expected, stored = self._checksum_so_far(), 0
        if self.rdb_version >= _FIRST_VERSION_WITH_CHECKSUM:
            stored = int.from_bytes((yield from cursor.wait(lambda at: at.take(8))), "little")
        if stored not in (0, expected):
            raise damaged("the file's checksum is wrong")
        self.finished = True
        yield End(checked=stored != 0)

    def _opcode(self, opcode: int) -> Steps:
        cursor = self._cursor
        wait = cursor.wait
        valkey = self.rdb_version >= FIRST_VALKEY_RDB_VERSION
        if opcode == _SELECT:
            self._db = yield from wait(Cursor.count)
        elif opcode == _DEADLINE_MS:
            self._deadline_ms = yield from wait(Cursor.int64)
        elif opcode == _DEADLINE_S:
            self._deadline_ms = 1000 * int.from_bytes((yield from wait(lambda at: at.take(4))), "little")
        elif opcode == _AUX:
            yield Aux((yield from wait(Cursor.string)), (yield from wait(Cursor.string)))
        elif opcode == _FUNCTION:
            yield Function((yield from wait(Cursor.string)))
        elif opcode == _FREQUENCY:
            yield from wait(Cursor.byte)
        elif hints := {_IDLE: 1, _RESIZE: 2, _SLOT_INFO: 3}.get(opcode):
            for _ in range(hints):
                yield from wait(Cursor.number)
        elif opcode == _MODULE_AUX:
            module_id = yield from wait(Cursor.number)
            yield from walks.skip_module_items(cursor)
            yield ModuleAux(walks.module_name(module_id))
        elif opcode == _SLOT_IMPORT and valkey:
            yield from wait(Cursor.string)
            yield SlotImport((yield from wait(_slot_ranges)))
        elif opcode == formats.KEY_METADATA:
            yield from walks.skip_key_metadata(cursor)
        elif opcode == _HASH_TEMPLATE and not valkey:
            number = yield from wait(Cursor.number)
            self._templates[number] = yield from wait(walks.strings)
        else:
            raise RdbError(f"unknown opcode {opcode} in RDB version {self.rdb_version}; upgrade rreplay")

    def _one_key(self, type_byte: int) -> Steps:
        """A key that is big, damaged, or not all here yet."""
        cursor = self._cursor
        self._type_name = str(type_byte)
        key = self._key = yield from cursor.wait(Cursor.string)
        self._type_name = type_name = formats.type_name_of(type_byte, self.rdb_version)
        batch = Keys(self._db, self.rdb_version, [], [])
        if type_byte == formats.STRING:
            if (yield from cursor.wait(Cursor.plain_size)) <= SMALL_BYTES:
                batch.strings.append((key, (yield from cursor.wait(Cursor.string)), self._deadline_ms))
        elif body := (yield from cursor.wait(lambda _: self._small_body(type_byte))):
            batch.bodies.append((key, body, self._deadline_ms))
        elif type_byte == formats.MODULE:
            batch.bodies.append((key, (yield from _module_body(cursor)), self._deadline_ms))
        if batch.strings or batch.bodies:
            yield batch
        else:
            yield from self._pieces(key, type_name, type_byte)
        self._key = self._type_name = self._deadline_ms = None

    def _small_body(self, type_byte: int) -> bytes | None:
        start = self._cursor.position
        body = small_body(self._cursor, type_byte, self.rdb_version, self._templates)
        if body is None:
            self._cursor.position = start
        return body

    def _pieces(self, key: bytes, type_name: str, type_byte: int) -> Steps:
        start = self._passed + self._cursor.position
        # A piece is held until the next one shows that it is not the last.
        held = None
        for part in formats.walk_of(self._cursor, type_byte, self.rdb_version, self._templates):
            if part is None:
                yield None
                continue
            if held is not None:
                yield held
            held = Piece(self._db, key, self._deadline_ms, type_name, part, first=held is None, last=False)
        if held is not None:
            held.last = True
            if not formats.has_template(type_byte, self.rdb_version):
                size = self._passed + self._cursor.position - start
                held.extent = Extent(self.rdb_version, type_byte, start, size)
            yield held


def _slot_ranges(cursor: Cursor) -> list[tuple[int, int]]:
    return [(cursor.number(), cursor.number()) for _ in range(cursor.count())]


def _module_body(cursor: Cursor) -> Generator[None, None, bytes]:
    """Only its module could cut such a value in pieces."""
    body = bytearray([formats.MODULE])
    for part in walks.module(cursor):
        if part is None:
            yield None
            continue
        assert isinstance(part, ModuleBytes)
        body += part.data
        if len(body) > MAX_STRING_BYTES:
            raise RdbError("the value is over the limit of 1 GiB; split it or filter the key")
    return bytes(body)
