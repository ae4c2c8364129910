from typing import Annotated, Any

import typer

from rreplay.agent.console.client import AgentDown, ask_one
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, YesOption
from rreplay.cli.output import confirm, escape, human_duration, human_size, print_json, print_table, say
from rreplay.config import Config, load_config
from rreplay.errors import UserError


def sync(
    site: Annotated[
        str | None, typer.Argument(help="For --dry-run; default: any.", show_default=False)
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what first contact, or another option, would do.")
    ] = False,
    confirm_deletes: Annotated[
        bool, typer.Option("--confirm-deletes", help="Delete everywhere the keys that vanished here.")
    ] = False,
    refuse_deletes: Annotated[bool, typer.Option("--refuse-deletes", help="Copy them back instead.")] = False,
    keep_data: Annotated[
        bool, typer.Option("--keep-data", help="At its next start, the stopped agent does not refill Redis.")
    ] = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Show how far a full sync is. Agents start one themselves whenever it is needed."""
    settings = load_config(config)
    if confirm_deletes + refuse_deletes + keep_data > 1:
        raise UserError("give only one of --keep-data, --confirm-deletes and --refuse-deletes")
    if confirm_deletes or refuse_deletes:
        _settle_deletes(settings, confirm_deletes, dry_run, yes, as_json)
        return
    if keep_data:
        count = _keep_data(settings, dry_run, yes)
        advice = f"Start the agent, then run `rreplay repair --from {settings.site}`."
        advice = f"Shards that would keep what Redis holds: {count}" if dry_run else advice
        print_json({"shards": count}) if as_json else say(advice)
        return
    if dry_run:
        found = _preview(settings, site)
        print_json(found) if as_json else _show_preview(found)
        return
    shards = ask_one(settings, "status")["sync"]
    if as_json:
        print_json(shards)
    else:
        print_table(
            ("shard", "phase", "step", "read", "time left", "deletes held"), map(_row, shards.items())
        )


def _settle_deletes(settings: Config, deletes: bool, dry_run: bool, yes: bool, as_json: bool) -> None:

    held = ask_one(settings, "sync.held")
    if not (count := held["deletes"]):
        raise UserError("no deletes are waiting at this agent")
    action = f"delete {count:,} keys at every other site" if deletes else f"copy {count:,} keys back here"
    if dry_run and as_json:
        print_json(held)
    elif dry_run:
        say(f"This would {action}:")
        _show_keys(held["keys"], count)
    else:
        confirm(f"{action.capitalize()}?", yes)
        count = ask_one(settings, "sync.deletes", {"confirm": deletes}, None)
        done = "deleted" if deletes else "fetched"
        print_json({done: count}) if as_json else say(f"{done.capitalize()} {count:,} keys.")


def _keep_data(settings: Config, dry_run: bool, yes: bool) -> int:
    from rreplay.repair.standing import KEEP_DATA_FILE

    try:
        ask_one(settings, "status")
    except AgentDown:
        shards = [path for path in settings.data_dir.glob("shards/*") if path.is_dir()]
    else:
        raise UserError("the agent is running and would refill Redis; stop it, load the backup and try again")
    if not shards:
        raise UserError(f"no agent has run in {settings.data_dir}; check data_dir")
    if not dry_run:
        confirm("Keep what Redis holds now, and skip the writes that it lacks?", yes)
        for shard in shards:
            (shard / KEEP_DATA_FILE).touch(0o600)
    return len(shards)


def _row(item: tuple[str, dict[str, Any]]) -> tuple[Any, ...]:
    name, shard = item
    total = shard.get("total_bytes")
    read = f"{human_size(shard['done_bytes'])} of {human_size(total)}" if total else None
    return (
        name,
        shard["phase"],
        shard.get("step"),
        read,
        human_duration(shard.get("left_s")),
        shard["deletes_held"],
    )


def _preview(settings: Config, site: str | None) -> Any:
    import asyncio

    from rreplay.agent.sync.preview import preview_without_agent

    try:
        return ask_one(settings, "sync.preview", site, None)
    except AgentDown:
        return asyncio.run(preview_without_agent(settings, site))


def _show_preview(found: dict[str, Any]) -> None:
    print_table(
        ("to site", "keys to copy", "about", "used", "maxmemory", "fits"),
        [
            (
                to["site"],
                f"{to['keys']:,}",
                human_size(to["estimated_bytes"]),
                human_size(to["used_bytes"]),
                human_size(to["maxmemory_bytes"]) if to["maxmemory_bytes"] else None,
                "yes" if to["fits"] else "NO",
            )
            for to in found["destinations"]
        ],
    )
    say(f"Equal keys: {found['equal']:,}")
    say(f"Colliding keys, which site {found['winner']} wins: {found['collisions']:,}")
    _show_keys(found["colliding_keys"], found["collisions"])


def _show_keys(rows: list[dict[str, Any]], count: int) -> None:
    for row in rows:
        say(f"  {escape(row['key'])}  db {row['db']}")
    if more := count - len(rows):
        say(f"  and {more:,} more")
