"""The commands that put an image's contents into a shard."""

from collections.abc import Container

from rreplay import rdb
from rreplay.core.commands import normal_form
from rreplay.core.effects import OWN_PREFIX
from rreplay.core.frames import Command
from rreplay.core.slots import slot_of, slot_tags

_STAGING = OWN_PREFIX + b":part"


def key_commands(keys: rdb.Keys, dialect: rdb.Dialect, skipped: Container[bytes]) -> list[Command]:
    commands: list[Command] = [
        [b"set", key, value] if deadline is None else [b"set", key, value, b"PXAT", b"%d" % deadline]
        for key, value, deadline in keys.strings
        if key not in skipped
    ]
    version, payload_of = keys.rdb_version, rdb.payload_of
    bodies = [entry for entry in keys.bodies if entry[0] not in skipped]
    if dialect.loads(version):
        return commands + [
            [b"restore", key, b"%d" % (deadline or 0), payload_of(body, version), b"REPLACE", b"ABSTTL"]
            for key, body, deadline in bodies
        ]
    return commands + [
        [b"@restore", key, payload_of(body, version), b"%d" % (deadline or -1)]
        for key, body, deadline in bodies
    ]


def staging_key(key: bytes, is_cluster: bool) -> bytes:
    """Where a big key is put together, out of clients' sight."""
    return b"%s:{%s}" % (_STAGING, slot_tags()[slot_of(key)]) if is_cluster else _STAGING


def piece_commands(piece: rdb.Piece, staging: bytes, dialect: rdb.Dialect) -> list[Command]:
    return [c if c[1] == staging else [b"@run", staging, c] for c in piece.commands(staging, dialect)]


def unveil_commands(piece: rdb.Piece, staging: bytes) -> list[Command]:
    """UNLINK frees the old value in the background, which RENAME would not."""
    deadline = [[b"pexpireat", piece.key, b"%d" % piece.deadline_ms]] if piece.deadline_ms else []
    rename = [b"@derive", piece.key, [staging], [b"rename", staging, piece.key]]
    return [[b"unlink", piece.key], rename, *deadline]


def function_command(code: bytes) -> Command:
    [command] = normal_form([b"FUNCTION", b"LOAD", code], {})
    return command
