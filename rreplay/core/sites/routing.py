"""Which sites a write goes to: filters, routes, flushes and channels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from operator import itemgetter

import msgspec

from rreplay.core.effects import OWN_PREFIX, READS_OTHER_KEYS, SWEEPS, names_of
from rreplay.core.frames import Command, Run
from rreplay.core.sites.globs import matcher

Targets = tuple[str, ...] | None
"""Site names. None is every site, and no name is a write that stays where it was made."""

SENTINEL_CHANNEL = b"__sentinel__:hello"
_REQUESTS = frozenset({b"@want", b"@failed"})  # all that leaves a read-only site


def _swept(db: int, command: Command) -> tuple[int, ...]:
    return (int(command[2]), int(command[3])) if command[0] == b"@swap" else (db,)


@dataclass(frozen=True, order=True)
class Route:
    keys: str
    sites: tuple[str, ...] = ()
    sites_from_key: bool = False  # the key names them after its first colon: `to:eu,ch:...`

    def targets(self, key: bytes) -> tuple[str, ...]:
        if not self.sites_from_key:
            return self.sites
        named = key.partition(b":")[2].partition(b":")[0]
        return tuple(sorted(set(named.decode(errors="replace").split(","))))


Table = tuple[Route, ...]
"""One site's routes. The first that matches a key applies."""


def router(tables: Iterable[Sequence[Route]]) -> Callable[[bytes], Targets]:
    """Sends a key only to the sites that every table sends it to."""
    compiled = [[(matcher([route.keys]), route) for route in table] for table in tables if table]

    def targets(key: bytes) -> Targets:
        sites: Targets = None
        for table in compiled:
            for matches, route in table:
                if matches(key):
                    named = route.targets(key)
                    sites = named if sites is None else tuple(site for site in sites if site in named)
                    break
        return sites

    return targets


@dataclass
class KeyRules:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    databases: Sequence[int] | None = None
    exclude_databases: Sequence[int] = ()
    routes: Sequence[Route] = ()
    flush: str = "db"
    channels: Sequence[str] = ()
    others: "dict[str, KeyRules]" = field(default_factory=dict)  # of the sites that disagree
    read_only_site: str | None = None  # this one, while what is written here stays here

    def __post_init__(self) -> None:
        self._included = matcher(self.include or ["*"])
        self._excluded = matcher(self.exclude)
        self._published = matcher(self.channels)
        self.table: Table = tuple(
            replace(route, sites=tuple(sorted(set(route.sites)))) for route in self.routes
        )
        self.tables: list[Table] = sorted({rules.table for rules in (self, *self.others.values())} - {()})
        self._routed = router(self.tables)
        routed = (route.keys for table in self.tables for route in table)
        self._named = matcher([f"{OWN_PREFIX.decode()}*", *self.exclude, *routed])
        self.filters = bool(
            self.include or self.exclude or self.databases is not None or self.exclude_databases
        )
        self.narrows = self.filters or bool(self.tables)
        self.splits = self.narrows or self.read_only_site is not None

    def become(self, rules: "KeyRules") -> None:
        """In place, since every worker holds this object."""
        vars(self).update(vars(rules))

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> "KeyRules":
        return msgspec.msgpack.decode(packed, type=cls)

    def differences(self, other: "KeyRules") -> list[str]:
        """What two sites disagree on, of "filters" and "routes"."""

        def filters(rules: KeyRules) -> object:
            databases = None if rules.databases is None else set(rules.databases)
            return set(rules.include), set(rules.exclude), databases, set(rules.exclude_databases)

        differs = {"filters": filters(self) != filters(other), "routes": self.table != other.table}
        return [name for name in differs if differs[name]]

    def has_database(self, db: int) -> bool:
        return (self.databases is None or db in self.databases) and db not in self.exclude_databases

    def passes_filter(self, db: int, key: bytes) -> bool:
        if key.startswith(OWN_PREFIX) or not self.has_database(db):
            return False
        return bool(self._included(key)) and not self._excluded(key)

    def targets(self, db: int, key: bytes) -> Targets:
        return self._routed(key) if self.passes_filter(db, key) else ()

    def reaches(self, site: str, db: int, key: bytes) -> bool:
        targets = self.targets(db, key)
        return targets is None or site in targets

    def held_by(self, site: str, db: int, key: bytes) -> bool:
        """Whether the key is sent to that site, and its own filter lets it in."""
        return self.reaches(site, db, key) and self.others.get(site, self).passes_filter(db, key)

    def singled_out(self, db: int, commands: Sequence[Command]) -> set[bytes]:
        """The keys that need a closer look. Writes to the others go to every site as they are."""
        keys = list(map(itemgetter(1), commands))
        if not self.has_database(db) or not READS_OTHER_KEYS.isdisjoint(names_of(commands)):
            return set(keys)
        return {*filter(self._named, keys), *filterfalse(self._included, keys if self.include else ())}

    def split(self, runs: list[Run]) -> dict[Targets, list[Run]]:
        """The commands that leave this site, by their targets."""
        # Every site comes first, so that a flush comes before routed writes.
        parts: dict[Targets, list[tuple[int, list[Command]]]] = {None: []}
        for db, commands in runs:
            singled_out = self.singled_out(db, commands)
            for command in commands:
                targets = None
                if command[1] in singled_out or self.read_only_site:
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
        return {targets: [*part] for targets, part in parts.items() if part}

    def route(self, db: int, command: Command) -> tuple[Targets, Command]:
        name, key = command[:2]
        if key.startswith(OWN_PREFIX):
            return None if self._ships_keyless(db, command) and not self.read_only_site else (), command
        targets = self.targets(db, key)
        if self.read_only_site and targets != () and name not in _REQUESTS:
            return (self.read_only_site,), command  # in a frame all the same, for the merge rule here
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
