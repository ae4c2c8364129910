"""What both ends of the control socket agree on. Light to import, since every command does."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

NAME = "control.sock"
VERSION = 1
MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_ITEMS = 2**24  # a list is allocated as soon as its length is read
_MAX_PATH_BYTES = 100  # a socket's address holds 104 on macOS and 108 on Linux


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A name for `path` that fits a Unix socket's address."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        yield str(path)
    else:
        with contextlib.chdir(path.parent):
            yield path.name


def unpacker() -> Any:
    return msgpack.Unpacker(
        strict_map_key=False,
        max_buffer_size=MAX_MESSAGE_BYTES,
        max_array_len=_MAX_ITEMS,
        max_map_len=_MAX_ITEMS,
    )
