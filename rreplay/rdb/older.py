"""A newer server's stream in the oldest format that every supported server loads."""

from rreplay.rdb.cursor import Cursor, Incomplete
from rreplay.rdb.errors import damaged
from rreplay.rdb.parts import STREAM_ID
from rreplay.rdb.payloads import open_payload, payload_of

_OLDEST_TYPE, _OLDEST_VERSION = 19, 10
_NEWER_TYPES = (21, 26)
_TIME_BYTES = 8


def older_stream(payload: bytes) -> bytes | None:
    """Without consumers' active times and idempotent producers. None for any other value."""
    body, _ = open_payload(payload)
    if body[0] not in _NEWER_TYPES:
        return None
    cursor, kept, start = Cursor(body, 1, whole=True), [bytes([_OLDEST_TYPE])], 1
    try:
        for _ in range(2 * cursor.count()):
            cursor.string()
        for _ in range(8):  # the length, three ids, and the count of entries added
            cursor.number()
        for _ in range(cursor.count()):
            cursor.string(), cursor.number(), cursor.number(), cursor.number()
            for _ in range(cursor.count()):
                cursor.skip(STREAM_ID.size + _TIME_BYTES)
                cursor.number()
            for _ in range(cursor.count()):
                cursor.string()
                cursor.skip(_TIME_BYTES)
                kept.append(body[start : cursor.position])
                cursor.skip(_TIME_BYTES)
                start = cursor.position
                cursor.skip(STREAM_ID.size * cursor.count())
    except Incomplete:
        raise damaged("the value is cut short") from None
    return payload_of(b"".join([*kept, body[start : cursor.position]]), _OLDEST_VERSION)
