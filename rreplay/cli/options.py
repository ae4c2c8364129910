"""Options that commands share, and how their values are read."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from rreplay.config.values import duration
from rreplay.errors import UserError

DEFAULT_CONFIG = Path("/etc/rreplay/rreplay.toml")

ConfigOption = Annotated[
    Path,
    typer.Option("--config", "-c", envvar="RREPLAY_CONFIG", metavar="FILE", help="The agent's config file."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
KeyOption = Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only this key.")]
SinceOption = Annotated[
    str | None, typer.Option("--since", metavar="WHEN", help="An age such as 10m, or a time in ISO 8601.")
]


def key_bytes(argument: str) -> bytes:
    """A key as typed, or in the quoted form that reports print: `"a\\x00b"`."""
    raw = os.fsencode(argument)
    if len(raw) < 2 or raw[:1] != b'"' or raw[-1:] != b'"':
        return raw
    try:
        return raw[1:-1].decode("unicode_escape").encode("latin-1")
    except UnicodeError:
        raise UserError('the key has a wrong escape; write bytes like "a\\x00b"') from None


def seconds(text: str, option: str) -> float:

    try:
        return duration(text)
    except ValueError as error:
        raise UserError(f"{option} {error}") from None


def moment_us(text: str | None, option: str) -> int:
    """A time given as `10m` (ago) or in ISO 8601 (UTC unless it says otherwise). 0 if none is given."""
    if text is None:
        return 0
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            return max(1, int((time.time() - seconds(text, option)) * 1e6))
        except UserError:
            raise UserError(
                f'{option} must be an age such as "10m" or a time such as 2027-01-04T09:30'
            ) from None
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)
