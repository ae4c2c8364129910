"""What a server can load and which commands it has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rreplay.rdb.errors import RdbError

Vendor = Literal["redis", "valkey"]

# Both vendors write the same format up to version 11. Valkey's own numbering starts at 80.
LAST_SHARED_RDB_VERSION = 11
FIRST_VALKEY_RDB_VERSION = 80

_RDB_VERSIONS: dict[Vendor, list[tuple[tuple[int, int], int]]] = {
    "redis": [((8, 10), 15), ((8, 8), 14), ((8, 6), 13), ((7, 4), 12), ((7, 2), 11), ((7, 0), 10)],
    "valkey": [((9, 0), 80), ((7, 2), 11)],
}


@dataclass(frozen=True, slots=True)
class Dialect:
    """`rdb_version` is the newest format known here that the server loads."""

    vendor: Vendor
    version: tuple[int, ...]
    rdb_version: int

    def loads(self, rdb_version: int) -> bool:
        if rdb_version > self.rdb_version:
            return False
        return self.vendor == "redis" or not LAST_SHARED_RDB_VERSION < rdb_version < FIRST_VALKEY_RDB_VERSION

    def __str__(self) -> str:
        return f"{self.vendor.capitalize()} {'.'.join(map(str, self.version))}"


def dialect_of(info: Mapping[str, object]) -> Dialect:
    """From the fields of INFO server. Valkey also reports a fixed `redis_version`, which says nothing."""
    vendor: Vendor = "valkey" if "valkey_version" in info else "redis"
    field = info.get(f"{vendor}_version")
    text = field.decode("ascii", "replace") if isinstance(field, bytes) else str(field)
    if match := re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", text):
        version = tuple(int(number or 0) for number in match.groups())
        for since, rdb_version in _RDB_VERSIONS[vendor]:
            if version >= since:
                return Dialect(vendor, version, rdb_version)
    raise RdbError(f"server version {text!r} is not supported; use Redis 7.0 or Valkey 7.2, or later")
