import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rreplay.agent.console.client import AgentDown, ask_one
from rreplay.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    KeyOption,
    SinceOption,
    key_bytes,
    moment_us,
)
from rreplay.cli.output import (
    human_duration,
    human_size,
    human_time,
    note,
    print_json,
    print_json_list,
    print_table,
)
from rreplay.config import load_config
from rreplay.errors import UserError

if TYPE_CHECKING:
    from rreplay.backlog import BacklogReader
    from rreplay.cli.entries import Found, Search

backlog = typer.Typer(help="Look into the rings, whether or not the agent runs.", no_args_is_help=True)

DataDirOption = Annotated[
    Path | None, typer.Option("--data-dir", metavar="DIR", help="Read this directory, and need no config.")
]
OriginOption = Annotated[
    str | None, typer.Option("--origin", metavar="SITE[/SHARD[/EPOCH]]", help="Only writes made there.")
]
DbOption = Annotated[int | None, typer.Option("--db", min=0, help="Only this database.")]
OffsetOption = Annotated[
    int | None, typer.Option("--offset", min=0, help="Start at this offset of one ring.")
]
FullOption = Annotated[bool, typer.Option("--full", help="Do not shorten values over 1 KB.")]

_VALUE_BYTES = 1024
_POLL_S = 0.2


def _reader(config: Path, data_dir: Path | None) -> "BacklogReader":
    from rreplay.backlog import BacklogReader

    return BacklogReader((data_dir or load_config(config).data_dir) / "rings")


def _origins(reader: "BacklogReader", name: str | None, offset: int | None = None) -> list[str]:
    from rreplay.cli.entries import origins_named

    origins = origins_named(reader, name)
    if name is not None and not origins:
        raise UserError(f"there is no ring for {name!r}; `rreplay backlog list` shows the origins")
    if offset is not None and len(origins) > 1:
        raise UserError(
            "each ring has its own offsets; name one with --origin, as `rreplay backlog list` does"
        )
    return origins


def _stored_rings(reader: "BacklogReader") -> list[dict[str, Any]]:
    from rreplay.agent.console.progress import ring_rows, site_positions
    from rreplay.core.sites.topology import Node
    from rreplay.link.knowledge import Knowledge
    from rreplay.link.mesh import STATE_FILE

    last_heard = Knowledge(Node("", "", "", {}, ()), reader.directory / STATE_FILE)
    return ring_rows(reader, site_positions(last_heard.reports.values()))


@backlog.command("list")
def list_rings(
    config: ConfigOption = DEFAULT_CONFIG, data_dir: DataDirOption = None, json: JsonOption = False
) -> None:
    """Show each ring's size, offsets, oldest entry and time left."""
    rings = None
    if data_dir is None:
        try:
            rings = ask_one(load_config(config), "status")["rings"]
        except AgentDown:
            note("The agent is not running, so the sites' offsets are those that it last saved.")
    if rings is None:
        rings = _stored_rings(_reader(config, data_dir))
    if json:
        print_json({"rings": rings})
        return
    print_table(
        ("origin", "size", "write offset", "offset of each site", "oldest entry", "rate", "time left"),
        (
            (
                ring["origin"],
                human_size(ring["bytes"]),
                ring["write_offset"],
                " ".join(f"{site}={offset}" for site, offset in ring["offsets"].items()) or None,
                human_time(ring["oldest_timestamp_us"]),
                None if ring["bytes_per_second"] is None else f"{human_size(ring['bytes_per_second'])}/s",
                human_duration(ring["time_left_s"]),
            )
            for ring in rings
        ),
    )


def _print(found: Iterator["Found"], json: bool, full: bool) -> None:
    limit = None if full else _VALUE_BYTES
    if json:
        print_json_list(entry.document(limit) for entry in found)
    else:
        for entry in found:
            print(entry.line(limit))


@backlog.command()
def dump(
    config: ConfigOption = DEFAULT_CONFIG,
    data_dir: DataDirOption = None,
    key: KeyOption = None,
    db: DbOption = None,
    origin: OriginOption = None,
    offset: OffsetOption = None,
    since: SinceOption = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Stop at this age or time.")] = None,
    full: FullOption = False,
    json: JsonOption = False,
) -> None:
    """Print the writes that the rings hold, oldest first."""
    from rreplay.cli.entries import Search, find

    reader, wanted = _reader(config, data_dir), None if key is None else key_bytes(key)
    search = Search(wanted, db, offset or 0, moment_us(since, "--since"), moment_us(until, "--until"))
    _print(find(reader, _origins(reader, origin, offset), search), json, full)


def _follow(reader: "BacklogReader", name: str | None, search: "Search") -> Iterator["Found"]:
    from rreplay.cli.entries import by_time, in_frame, origins_named

    def news(origin: str, last: int) -> Iterator["Found"]:
        start, printed[origin] = printed.get(origin, 0) + 1, last
        for seq, offset, frame in reader.scan(origin, start, max(0, search.offset), search.since_us):
            if seq > last:
                return
            yield from in_frame(origin, seq, offset, frame, search)

    from_now = search.offset < 0 and not search.since_us
    printed = {origin: info.last for origin, info in reader.describe().items() if from_now}
    note("Following the rings. Ctrl-C stops.")
    while True:
        rings = reader.describe()
        grown = [o for o in origins_named(reader, name) if o in rings and rings[o].last > printed.get(o, 0)]
        yield from by_time(news(origin, rings[origin].last) for origin in grown)
        sys.stdout.flush()
        time.sleep(_POLL_S)


@backlog.command()
def tail(
    config: ConfigOption = DEFAULT_CONFIG,
    data_dir: DataDirOption = None,
    key: KeyOption = None,
    db: DbOption = None,
    origin: OriginOption = None,
    offset: OffsetOption = None,
    since: SinceOption = None,
    count: Annotated[int | None, typer.Option("--count", "-n", min=1, help="Stop after this many.")] = None,
    full: FullOption = False,
    json: JsonOption = False,
) -> None:
    """Print writes as they come, from now or from an earlier point."""
    from rreplay.cli.entries import Search

    reader, wanted = _reader(config, data_dir), None if key is None else key_bytes(key)
    _origins(reader, origin, offset)
    search = Search(wanted, db, -1 if offset is None else offset, moment_us(since, "--since"))
    with suppress(KeyboardInterrupt):
        _print(islice(_follow(reader, origin, search), count), json, full)


@backlog.command()
def check(
    config: ConfigOption = DEFAULT_CONFIG,
    data_dir: DataDirOption = None,
    origin: OriginOption = None,
    json: JsonOption = False,
) -> None:
    """Read every frame and verify its checksum. Exits with 1 if any is damaged."""
    from rreplay.agent.service.orders import child_directories
    from rreplay.cli.entries import origins_named

    main = _reader(config, data_dir)
    _origins(main, origin)
    children = [path for path in child_directories(main.directory.parent) if (path / "rings").is_dir()]
    readers = {0: main} | {int(path.name): _reader(config, path) for path in children}
    results: list[dict[str, Any]] = []
    for process, reader in readers.items():
        names, rings = origins_named(reader, origin), reader.describe()
        results += (
            {
                "origin": name,
                "process": process,
                "frames": rings[name].last - rings[name].first + 1,
                "damaged": list(reader.check(name)),
            }
            for name in names
        )
    if json:
        print_json({"rings": results})
    else:
        rows = (
            (r["origin"], r["process"], r["frames"], len(r["damaged"]), min(r["damaged"], default=None))
            for r in results
        )
        print_table(("origin", "process", "frames", "damaged", "first damaged"), rows)
    if any(result["damaged"] for result in results):
        raise UserError(
            "frames are damaged; the agent fetches those that it needs from others, but check the disk"
        )
