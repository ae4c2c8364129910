"""Which concurrent writes leave a queue in different orders at different sites."""

from rreplay.core.effects import Kind
from rreplay.core.frames import Origin
from rreplay.core.merging.pops import pop_of
from rreplay.core.writes import Write

Lane = tuple[str, bytes]
"""What a write does, and at which end or to which group."""

Strays = dict[Origin, Write]
"""Each origin's last word that its copy is out of step."""


def _lane(write: Write) -> Lane | None:
    name, command = write.name, write.command
    if name in (b"lpush", b"rpush"):
        return "push", name[:1].upper()
    if name == b"@give":
        return "give", command[2]
    if name == b"@ltake" and command[2][0].lower() == b"lrem":
        return "remove", b""
    if pop := pop_of(command):
        return "pop", pop[0]
    if name == b"@xadd":
        return "append", b""
    if name == b"@group":
        return "group", command[3]
    if name == b"@xtake" and command[2][0].lower() == b"xdel":
        return "erase", b""
    if write.kind in (Kind.ASSIGN, Kind.ADD):
        return ("cell", b"") if write.effect.family else None
    return "any", b""


def _commute(a: Lane, b: Lane) -> bool:
    match sorted((a[0], b[0])):
        case ["give" | "pop" | "push", "push"] | ["give", "give" | "pop"] | ["group", "group"]:
            return a[1] != b[1]
        case ["push", "remove"]:  # unless both name one element
            return True
        case ["cell", "cell"] | ["append", "group"] | ["append" | "erase", "erase"]:
            return True
    return False


def trusted(write: Write, census: Write | None, strays: Strays) -> bool:
    """A pop means the same everywhere only in the order of its own site's census, and not after that
    site has skipped one."""
    if write.kind is not Kind.TAKE:
        return True
    stray = strays.get(write.origin)
    if stray and write.covers(stray) and not (census and census.covers(stray)):
        return False
    return census is None or write.origin == census.origin


class Lanes:
    def __init__(self) -> None:
        self._last: dict[tuple[Origin, Lane], Write] = {}
        self._pushes: list[Write] = []  # not yet in `_naming`, which only an LREM makes worth filling
        self._naming: dict[tuple[str, bytes], dict[Origin, Write]] = {}  # by action and element

    def _naming_the_same(self, write: Write, action: str) -> list[Write]:
        """Each origin's last LREM of what this write pushes, or last push of what it removes."""
        if action == "remove":
            element = write.command[2][3]
            self._naming.setdefault((action, element), {})[write.origin] = write
            for push in self._pushes:
                for pushed in push.command[2:]:
                    self._naming.setdefault(("push", pushed), {})[push.origin] = push
            self._pushes = []
            return list(self._naming.get(("push", element), {}).values())
        if action != "push":
            return []
        self._pushes.append(write)
        elements = write.command[2:] if self._naming else ()
        return [other for each in elements for other in self._naming.get(("remove", each), {}).values()]

    def add(self, write: Write, census: Write | None = None) -> bool:
        """Whether the write clashes with an earlier one whose place the census has not fixed."""
        lane = _lane(write)
        if lane is None:
            return False
        self._last[write.origin, lane] = write
        rivals = self._naming_the_same(write, lane[0])
        for (origin, other_lane), other in self._last.items():
            if origin != write.origin and write.concurrent(other) and not _commute(lane, other_lane):
                rivals.append(other)
        return any(write.concurrent(other) and not (census and census.covers(other)) for other in rivals)
