"""Which sites a write goes to: filters, routes, flushes and channels."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from rreplay.core.effects import OWN_PREFIX, READS_OTHER_KEYS, SWEEPS
from rreplay.core.frames import Command, Run

Targets = tuple[str, ...] | None
"""Site names. None is every site, and no name is a write that stays where it was made."""

SENTINEL_CHANNEL = b"__sentinel__:hello"


def _translate(glob: str) -> bytes:
    """Redis's glob as fnmatch spells it. Latin-1 keeps one character per byte."""

    def respell(match: re.Match[str]) -> str:
        if match[1] is not None:
            return f"[{match[1]}]" if match[1] in "*?[" else match[1]
        return "[!"

    text = re.sub(r"\\(.)|\[\^", respell, glob.encode().decode("latin-1"), flags=re.DOTALL)
    return fnmatch.translate(text).encode("latin-1")


def matcher(globs: Iterable[str]) -> Callable[[bytes], object]:
    return re.compile(b"|".join(map(_translate, globs)) or rb"(?!)").match


def _swept(db: int, command: Command) -> tuple[int, ...]:
    return (int(command[2]), int(command[3])) if command[0] == b"@swap" else (db,)


@dataclass(frozen=True)
class Route:
    keys: str
    sites: tuple[str, ...] = ()
    sites_from_key: bool = False  # the key names them after its first colon: `to:eu,ch:...`


@dataclass
class KeyRules:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    databases: Sequence[int] | None = None
    exclude_databases: Sequence[int] = ()
    routes: Sequence[Route] = ()
    flush: str = "db"
    channels: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._included = matcher(self.include or ["*"])
        self._excluded = matcher(self.exclude)
        self._published = matcher(self.channels)
        self._routes = [(matcher([route.keys]), route) for route in self.routes]
        by_key = self.include or self.exclude or self.routes
        self.narrows = bool(by_key or self.databases is not None or self.exclude_databases)

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> "KeyRules":
        return msgspec.msgpack.decode(packed, type=cls)

    def has_database(self, db: int) -> bool:
        return (self.databases is None or db in self.databases) and db not in self.exclude_databases

    def targets(self, db: int, key: bytes) -> Targets:
        if key.startswith(OWN_PREFIX) or not self.has_database(db):
            return ()
        if not self._included(key) or self._excluded(key):
            return ()
        for matches, route in self._routes:
            if matches(key):
                if not route.sites_from_key:
                    return route.sites
                named = key.partition(b":")[2].partition(b":")[0]
                return tuple(sorted(set(named.decode(errors="replace").split(","))))
        return None

    def reaches(self, site: str, db: int, key: bytes) -> bool:
        targets = self.targets(db, key)
        return targets is None or site in targets

    def split(self, runs: list[Run]) -> dict[Targets, list[Run]]:
        """The commands that leave this site, by their targets."""
        parts: dict[Targets, list[Run]] = {None: []}  # first, so that a flush comes before routed writes
        for db, commands in runs:
            for command in commands:
                targets, command = self.route(db, command)
                if command[0] in SWEEPS:
                    # The receiver needs the rules to know which keys this site would have sent.
                    command = [*command, self.pack()]
                    for other in parts.keys() - {None}:
                        parts[other] = [
                            r
                            for r in parts[other]
                            if command[2] != b"all" and r[0] not in _swept(db, command)
                        ]
                if targets != ():
                    part = parts.setdefault(targets, [])
                    if not part or part[-1][0] != db:
                        part.append((db, []))
                    part[-1][1].append(command)
        return {targets: part for targets, part in parts.items() if part}

    def route(self, db: int, command: Command) -> tuple[Targets, Command]:
        name, key = command[:2]
        if key.startswith(OWN_PREFIX):
            return None if self._ships_keyless(db, command) else (), command
        targets = self.targets(db, key)
        if name in READS_OTHER_KEYS and any(self.targets(db, source) != targets for source in command[2]):
            return targets, [b"@fetch", key]
        return targets, command

    def _ships_keyless(self, db: int, command: Command) -> bool:
        match command:
            case [b"@flush", _, b"all"] | [b"@function", _, b"flush"]:
                return self.flush == "all"
            case [b"@flush", *_]:
                return self.flush != "none" and self.has_database(db)
            case [b"@publish", _, [_, channel, _]]:
                return channel != SENTINEL_CHANNEL and bool(self._published(channel))
        return command[0] in (b"@function", b"@swap") or command[:2] == [b"@run", OWN_PREFIX]
