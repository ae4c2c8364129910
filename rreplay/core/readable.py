"""A frame's commands as Redis spells them. One that Redis has no command for keeps its `@`."""

from collections.abc import Iterator, Sequence
from typing import Any

from rreplay.core.effects import READS_OTHER_KEYS
from rreplay.core.frames import Command

_ENDS = {b"L": b"LEFT", b"R": b"RIGHT"}


def _flat(item: Any) -> Iterator[bytes]:
    if isinstance(item, list | tuple):
        for part in item:
            yield from _flat(part)
    elif item is not None:
        yield item if isinstance(item, bytes) else str(item).encode()


def _spelt(command: Command) -> Command:
    match command:
        case [
            b"@run" | b"@zrun" | b"@ztake" | b"@ltake" | b"@xtake" | b"@group" | b"@publish",
            _,
            list(inner),
            *_,
        ]:
            return inner
        case [b"@derive" | b"@merge", _, _, list(inner), *_]:
            return inner
        case [b"@restore", key, payload, deadline]:
            return [b"restore", key, max(0, int(deadline)), payload, b"REPLACE", b"ABSTTL"]
        case [b"@function", _, action, *arguments]:
            return [b"function", action.upper(), *arguments]
        case [b"@expire", *arguments]:
            return [b"pexpireat", *arguments]
        case [b"@keep", *arguments]:
            return [b"set", *arguments, b"KEEPTTL"]
        case [b"@insert", *arguments]:
            return [b"linsert", *arguments]
        case [b"@xadd", *arguments]:
            return [b"xadd", *arguments]
        case [b"@pop", key, end, count]:
            return [end + b"pop", key, count]
        case [b"@move" | b"@give" as name, key, end, _]:
            return [name, key, _ENDS[end]]
        case [b"@flush", _, scope, *_]:
            return [b"flush" + scope]
        case [b"@swap", _, first, second, *_]:
            return [b"swapdb", first, second]
    return command


def redis_words(command: Command) -> list[bytes]:
    spelt = _spelt(command) if command[0][:1] == b"@" else command
    name, *arguments = spelt if {*map(type, spelt)} == {bytes} else _flat(spelt)
    return [name.upper(), *arguments]


def redis_commands(commands: Sequence[Command], key: bytes | None = None) -> Iterator[list[bytes]]:
    """With a key, only those that write or read it. The two halves of a move are joined again."""
    skip = False
    for index, command in enumerate(commands):
        if skip:
            skip = False
            continue
        following = commands[index + 1] if command[0] == b"@move" and index + 1 < len(commands) else None
        if following and following[0] == b"@give" and following[3] == command[3]:
            skip = True
            if key in (None, command[1], following[1]):
                yield [b"LMOVE", command[1], following[1], _ENDS[command[2]], _ENDS[following[2]]]
        elif key in (None, command[1]) or (command[0] in READS_OTHER_KEYS and key in command[2]):
            yield redis_words(command)
