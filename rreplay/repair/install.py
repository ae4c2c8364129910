"""The commands that put an image's contents into a shard."""

from collections.abc import Collection, Iterable

from rreplay import rdb
from rreplay.core.effects import NEVER, OWN_PREFIX, deadline_of
from rreplay.core.frames import Command
from rreplay.core.merging.batch import Batch
from rreplay.core.packed import Packed
from rreplay.core.slots import slot_of, slot_tags
from rreplay.core.tailing.commands import normal_form

_STAGING = OWN_PREFIX + b":part"
_MSET_PAIRS = 1000
_NAMES = frozenset({b"set", b"mset", b"restore"})
_ITEM = b"$%d\r\n%b\r\n"
_PAIR = _ITEM * 2
_SET_AT = b"*5\r\n$3\r\nset\r\n" + _PAIR + b"$4\r\nPXAT\r\n" + _ITEM
_RESTORE = b"*5\r\n$7\r\nrestore\r\n" + _ITEM + b"$1\r\n0\r\n" + _ITEM + b"$7\r\nREPLACE\r\n"
_RESTORE_AT = b"*6\r\n$7\r\nrestore\r\n" + _ITEM * 3 + b"$7\r\nREPLACE\r\n$6\r\nABSTTL\r\n"


def without(keys: rdb.Keys, skipped: Collection[bytes]) -> rdb.Keys:
    if not skipped:
        return keys
    strings, bodies = ([e for e in entries if e[0] not in skipped] for entries in (keys.strings, keys.bodies))
    return rdb.Keys(keys.db, keys.rdb_version, strings, bodies)


def lasting(keys: rdb.Keys, names: Collection[bytes]) -> rdb.Keys:
    """With no deadline for those named."""
    if not names:
        return keys
    strings, bodies = (
        [(key, value, None if key in names else deadline) for key, value, deadline in entries]
        for entries in (keys.strings, keys.bodies)
    )
    return rdb.Keys(keys.db, keys.rdb_version, strings, bodies)


def prolonging(commands: Iterable[Command]) -> list[Command]:
    """Keeps each of their keys for at least as long as these commands say."""
    deadlines = ((command[1], deadline_of(command)) for command in commands)
    return [
        [b"persist", key] if at == NEVER else [b"pexpireat", key, b"%d" % at, b"GT"]
        for key, at in deadlines
        if at is not None
    ]


def key_batch(keys: rdb.Keys, dialect: rdb.Dialect, is_cluster: bool) -> Batch:
    batch = Batch()
    if not dialect.loads(version := keys.rdb_version):
        batch.frames.extend_run(
            keys.db,
            [
                [b"@restore", key, rdb.payload_of(body, version), b"%d" % (deadline or -1)]
                for key, body, deadline in keys.bodies
            ],
        )
        keys = rdb.Keys(keys.db, version, keys.strings, [])
    if packed := _packed(keys, fuses=not is_cluster):
        batch.frames.extend_run(keys.db, packed)
    return batch


def _packed(keys: rdb.Keys, fuses: bool) -> Packed:
    """The receiver of a first sync spends its time here, and Redis spends some on every argument."""
    commands = [
        _SET_AT % (len(key), key, len(value), value, len(due := b"%d" % deadline), due)
        for key, value, deadline in keys.strings
        if deadline is not None
    ]
    pairs = [_PAIR % (len(key), key, len(value), value) for key, value, due in keys.strings if due is None]
    if not fuses:
        commands += map(b"*3\r\n$3\r\nset\r\n".__add__, pairs)
    for at in range(0, len(pairs), _MSET_PAIRS) if fuses else ():
        some = pairs[at : at + _MSET_PAIRS]
        commands.append(b"*%d\r\n$4\r\nmset\r\n%b" % (1 + 2 * len(some), b"".join(some)))
    payloads = rdb.payloads_of([entry[1] for entry in keys.bodies], keys.rdb_version)
    commands += [
        _RESTORE % (len(key), key, len(payload), payload)
        if deadline is None
        else _RESTORE_AT % (len(key), key, len(due := b"%d" % deadline), due, len(payload), payload)
        for (key, _, deadline), payload in zip(keys.bodies, payloads, strict=True)
    ]
    return Packed(b"".join(commands), len(commands), _NAMES, is_resp=True)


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
