"""Keeps what a slot migration writes at its target apart from what clients write.

A key that arrives leaves a mark among the local writes. The mark never leaves the site: it is there to be
matched with the DEL that the migration leaves at the source.
"""

from collections.abc import Mapping

from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Command, SlotRanges
from rreplay.core.slots import slot_mask, slot_of, united
from rreplay.core.tailing import commands as table

_ENDED = (b"completed", b"failed", b"canceled")


def arrival(key: bytes, deadline: bytes = b"0") -> Command:
    return [table.UNJUDGED, key, deadline]


def is_arrival(command: Command) -> bool:
    return command[0] == table.UNJUDGED and len(command) == 3


class Imports:
    def __init__(self, running: Mapping[bytes, SlotRanges], key_specs: Mapping[bytes, table.KeySpec]) -> None:
        self.running = dict(running)  # atomic migrations, by name
        self.has_arrivals = False
        self._key_specs = key_specs
        self._keys: dict[bytes, set[tuple[int, bytes]]] = {}  # where the source will delete them one by one
        self._abandoned: set[tuple[int, bytes]] = set()

    def __bool__(self) -> bool:
        """Whether even a plain write may be a migration's."""
        return bool(self.running)

    def sort(self, db: int, command: Command) -> list[tuple[int, Command]]:
        """The normal forms of a client's part in this command, and the marks of keys that arrived."""
        name = command[0].lower()
        if name == b"restore-asking":
            self.has_arrivals = True
            return [(db, arrival(command[1], command[2]))]
        if name == b"cluster":
            return self._announced([word.upper() for word in command[:4]], command)
        if name == b"function" and self.running and command[1].lower() == b"restore":
            return []
        if name in (b"del", b"unlink"):
            normals = [[table.UNJUDGED, key] for key in command[1:]]  # MIGRATE deletes many keys at once
        else:
            normals = list(table.normal_form(command, self._key_specs))
        if self.running or self._abandoned:
            normals = [normal for normal in normals if not self.is_imported(db, normal)]
        return [(db, normal) for normal in normals]

    def is_imported(self, db: int, command: Command) -> bool:
        name, key = command[:2]
        if name == table.IN_DATABASE:
            return self.is_imported(int(key), command[2])
        deletes = name == b"del" or (name == table.UNJUDGED and not table.is_of_fields(command))
        if deletes and (db, key) in self._abandoned:
            self._abandoned.remove((db, key))
            return True
        for job, slots in self.running.items():
            if not key.startswith(OWN_PREFIX) and slot_mask(slots)[slot_of(key)]:
                if (keys := self._keys.get(job)) is not None:
                    (keys.discard if deletes else keys.add)((db, key))
                return True
        return False

    def _announced(self, words: list[bytes], command: Command) -> list[tuple[int, Command]]:
        match words[1:]:
            case [b"SYNCSLOTS", b"CONF", b"ASM-TASK"]:
                job, _, _, operation, state, slots = command[4].split(b":")
                if operation == b"import" and state not in _ENDED:
                    bounds = [[int(n) for n in item.split(b"-")] for item in slots.split()]
                    self.running[job] = united(tuple((pair[0], pair[-1]) for pair in bounds))
                else:
                    self.running.pop(job, None)
            case [b"SYNCSLOTS", b"ESTABLISH", _]:
                job, edges = _after(command, b"NAME")[0], list(map(int, _after(command, b"SLOTSRANGE")))
                self.running[job] = united(tuple(zip(edges[::2], edges[1::2], strict=True)))
                self._keys[job] = set()
            case [b"SYNCSLOTS", b"FINISH", _]:
                job = _after(command, b"NAME")[0]
                self.running.pop(job, None)
                keys = self._keys.pop(job, set())
                if _after(command, b"STATE")[0].upper() == b"SUCCESS":
                    self.has_arrivals = True
                    return [(db, arrival(key)) for db, key in sorted(keys)]
                self._abandoned |= keys
        return []


def _after(command: Command, word: bytes) -> list[bytes]:
    return command[[argument.upper() for argument in command].index(word) + 1 :]
