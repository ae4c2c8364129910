from collections import deque
from typing import Annotated, Any

import typer

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, SinceOption, key_bytes, moment_us
from rreplay.cli.output import escape, human_size, human_time, print_json, print_table, say

_LATEST = 10
_VALUE_BYTES = 80


def explain(
    key: Annotated[str, typer.Argument(metavar="KEY")],
    config: ConfigOption = DEFAULT_CONFIG,
    db: Annotated[int, typer.Option("--db", min=0, help="The key's database.")] = 0,
    since: SinceOption = "1h",
    json: JsonOption = False,
) -> None:
    """Show a key's filter, route, latest writes, and value digest at each site."""
    from rreplay.backlog import BacklogReader
    from rreplay.cli.entries import Search, find

    settings, name = locate(config), key_bytes(key)
    search = Search(name, db, since_us=moment_us(since, "--since"))
    report = {"key": name, "db": db} | ask_one(settings, "explain", {"db": db, "key": name})
    reader = BacklogReader(settings.data_dir / "rings")
    writes = deque(find(reader, reader.origins(), search), maxlen=_LATEST)
    if json:
        print_json(report | {"writes": [write.document(_VALUE_BYTES) for write in writes]})
        return
    say(f"Key:    {escape(name)} in database {db}")
    say(f"Filter: {report['filter']}")
    say(f"Route:  {report['route']}")
    say()
    print_table(("site", "sends it to", "type", "memory", "deadline", "digest"), map(_row, report["sites"]))
    say()
    if not writes:
        say(f"The rings hold no write to it since {human_time(search.since_us)}.")
        return
    rows = ((human_time(w.frame.timestamp), w.frame.origin, w.command(_VALUE_BYTES)) for w in writes)
    print_table(("time", "origin", "latest writes"), rows)


def _row(site: dict[str, Any]) -> tuple[Any, ...]:
    targets = site.get("targets", "?")
    where = "every site" if targets is None else ", ".join(targets) or "no site"
    size, deadline = site.get("memory_bytes"), site.get("deadline_ms")
    digest = site.get("error") or site.get("digest") or ("too large to digest" if size else None)
    return (
        site["site"],
        where,
        site.get("type"),
        size and human_size(size),
        human_time(deadline and deadline * 1000),
        digest,
    )
