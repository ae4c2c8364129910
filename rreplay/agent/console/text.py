"""Keys, values and figures as text that is safe on a terminal and in a log line."""

import re
from datetime import UTC, datetime

_BARE = re.compile(rb"[!#-&*-\[\]-~]+")
_YEAR_10000_US = 253402300800 * 10**6
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def printable(text: str) -> str:
    """One line, with every control character escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _ESCAPES.get(c) or _hex(c) for c in text)


def _hex(character: str) -> str:
    raw = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in raw)


def escape(value: bytes, limit: int | None = None) -> str:
    """A key or value as redis-cli reads it: bare if it is one plain word, or else in quotes."""
    if limit is not None and len(value) > limit:
        return f"{escape(value[:limit])}...[{len(value)} bytes]"
    if _BARE.fullmatch(value):
        return value.decode()
    text = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').decode(errors="surrogateescape")
    return f'"{printable(text)}"'


def human_size(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TB"


def human_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if abs(seconds) >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def human_time(timestamp_us: int | None) -> str:
    if timestamp_us is None:
        return "-"
    if not 0 <= timestamp_us < _YEAR_10000_US:  # a deadline can be any 64-bit number
        return f"{timestamp_us} us"
    moment = datetime.fromtimestamp(timestamp_us // 10**6, UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{timestamp_us % 10**6:06}Z"
