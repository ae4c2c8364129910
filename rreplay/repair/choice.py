"""Whose copy of a differing key is right."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rreplay import rdb
from rreplay.core.effects import EFFECTS, NO_KEY, SWEEPS, Kind
from rreplay.core.frames import Frame, runs_of, site_of
from rreplay.core.writes import Key
from rreplay.repair.image import fingerprint

ABSENT = -1  # the fingerprint of a key that does not exist
NEWEST, MAJORITY, WRITER, PRESENT, HERE, TOLD = "newest", "majority", "last-writer", "present", "here", "from"
CERTAIN = (NEWEST, TOLD)


class LastWrite(NamedTuple):
    timestamp: int
    site: str
    leaves: int | None  # the fingerprint after it, if the write alone says so


class Copy(NamedTuple):
    fingerprint: int
    last_write: LastWrite | None


def last_writes(frame: Frame, keys: Collection[Key]) -> Iterator[tuple[Key, LastWrite]]:
    """In order, so a key's last one counts."""
    site = site_of(frame.origin)
    for db, commands in runs_of(frame):
        for command in [c for c in commands if (db, c[1]) in keys or c[1] == NO_KEY]:
            name, key = command[0].lower(), command[1]
            if name in SWEEPS:
                yield from ((other, LastWrite(frame.timestamp, "", None)) for other in keys)
            elif name == b"set":
                deadline = int(command[4]) if len(command) == 5 else None
                leaves = fingerprint(db, key, rdb.string_digest(command[2]), deadline)
                yield (db, key), LastWrite(frame.timestamp, site, leaves)
            elif EFFECTS[name].kind is not Kind.SIGNAL and key != NO_KEY:
                yield (db, key), LastWrite(frame.timestamp, site, ABSENT if name == b"del" else None)


def choose(copies: Mapping[str, Copy], eligible: Collection[str], here: str) -> tuple[str, str] | None:
    """The winning site and the reason. Only an eligible site's copy can be sent to the others."""
    sites = sorted((site for site in copies if site in eligible), key=lambda site: (site != here, site))
    writes = [copy.last_write for copy in copies.values() if copy.last_write]
    last = max(writes, key=lambda write: write.timestamp, default=None)
    votes = Counter(copy.fingerprint for copy in copies.values())
    most = [value for value, count in votes.items() if count == max(votes.values())]
    tied = [site for site in sites if copies[site].fingerprint in most] or sites
    present = [site for site in tied if copies[site].fingerprint != ABSENT]
    tests = {
        NEWEST: [site for site in sites if last and copies[site].fingerprint == last.leaves],
        MAJORITY: [site for site in sites if [copies[site].fingerprint] == most],
        WRITER: [site for site in present if last and site == last.site],
        PRESENT: present if len({copies[site].fingerprint for site in present}) == 1 else [],
        HERE: present or tied,
    }
    return next(((passed[0], reason) for reason, passed in tests.items() if passed), None)
