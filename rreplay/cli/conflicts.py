from collections import deque
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict

from rreplay.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    KeyOption,
    SinceOption,
    key_bytes,
    moment_us,
)
from rreplay.cli.output import escape, human_time, note, print_json, print_table, say
from rreplay.config import load_config
from rreplay.errors import UserError

if TYPE_CHECKING:
    from rreplay.backlog.conflicts import Record, Side


def conflicts(
    invocation: typer.Context,
    config: ConfigOption = DEFAULT_CONFIG,
    key: KeyOption = None,
    since: SinceOption = None,
    limit: Annotated[int, typer.Option(min=0, help="Show only the latest so many; 0 for all.")] = 100,
    json: JsonOption = False,
) -> None:
    """Show the writes that lost a conflict or were refused, with the winner of each."""
    if invocation.invoked_subcommand:
        # An option before the subcommand would be dropped, and it could then act on another agent.
        sources = map(invocation.get_parameter_source, invocation.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise UserError(f"put the options after `{invocation.invoked_subcommand}`")
        return

    from rreplay.backlog.conflicts import ConflictLog

    data_dir = load_config(config).data_dir
    if not data_dir.is_dir():
        raise UserError(f"{data_dir} does not exist; check data_dir, or run the agent first")
    wanted, since_us = None if key is None else key_bytes(key), moment_us(since, "--since")
    latest: deque[Record] = deque(maxlen=limit or None)
    total = 0
    for record in ConflictLog(data_dir).read():
        if wanted in (None, record.key) and _time_us(record) >= since_us:
            latest.append(record)
            total += 1
    if json:
        print_json({"total": total, "conflicts": [_document(r) for r in latest]})
        return
    _show(list(latest))
    if total > len(latest):
        note(f"These are the latest {len(latest)} of {total}. --limit 0 shows all.")


def _time_us(record: "Record") -> int:
    return max(side.timestamp_us for side in (record.loser, record.winner) if side)


def _document(record: "Record") -> dict[str, Any]:

    fields = asdict(record)
    return fields | {name: fields[name] and asdict(fields[name]) for name in ("loser", "winner")}


def _command(side: "Side") -> str:
    return " ".join(map(escape, side.words)) if side.words else f"{side.command.upper()} ..."


def _show(records: list["Record"]) -> None:
    if not records:
        say("No conflicts.")
        return
    rows: list[tuple[Any, ...]] = []
    for record in records:
        loser, winner = record.loser, record.winner
        command = _command(loser) + (f" ({record.error})" if record.error else "")
        rows.append(
            (
                record.db,
                record.key,
                record.reason,
                loser.site,
                human_time(loser.timestamp_us or None),
                command,
            )
        )
        if winner:
            rows.append(
                ("", "", "won", winner.site, human_time(winner.timestamp_us or None), _command(winner))
            )
    print_table(("db", "key", "outcome", "site", "time", "write"), rows)
