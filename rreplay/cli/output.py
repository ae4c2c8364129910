"""Tables, JSON and questions. Everything printed here is safe on a terminal, whatever a key holds."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rreplay.agent.console.text import escape, human_duration, human_size, human_time, printable
from rreplay.errors import UserError

__all__ = [
    "confirm",
    "escape",
    "human_duration",
    "human_size",
    "human_time",
    "note",
    "print_json",
    "print_json_list",
    "print_table",
    "printable",
    "say",
]

_CELL_BYTES = 200


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    """To standard error, so that it never mixes with a report."""
    print(printable(line), file=sys.stderr)


def print_json(document: Any) -> None:
    """Bytes become text as `escape` writes them."""
    print(json.dumps(document, indent=2, default=escape))


def print_json_list(items: Iterable[Any]) -> None:
    """One JSON array, in flat memory. It is closed even if the items end in an error or Ctrl-C."""
    separator = "["
    try:
        for item in items:
            # Whole lines, since a progress bar would flush half of one as markup.
            print(separator + json.dumps(item, default=escape))
            separator = ","
    finally:
        print("[]" if separator == "[" else "]")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [[header.upper() for header in headers], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return escape(value, _CELL_BYTES)
    return "-" if value is None else printable(str(value))


def confirm(question: str, yes: bool = False) -> None:
    """Return only if the user agrees, now or by `--yes`."""
    if yes:
        return
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise UserError("nothing was changed; answer y, or pass --yes")
