from typing import Annotated

import typer

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, DryRunOption, JsonOption, YesOption, key_bytes
from rreplay.cli.output import confirm, human_size, human_time, print_json, print_table, say
from rreplay.config import load_config
from rreplay.errors import UserError


def restore(
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", show_default=False)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every key that has a kept value.")] = False,
    db: Annotated[int | None, typer.Option(help="Only in this database.")] = None,
    only_id: Annotated[int | None, typer.Option("--id", help="This value, not the key's newest.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the kept values.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Remove the kept values instead.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Bring back values that lost at first contact, in a recovery or in a repair."""
    import asyncio

    from rreplay.repair.losers import Losers
    from rreplay.repair.restoring import restore_losers

    settings = load_config(config)
    store = Losers(settings.data_dir)
    if not (keys or everything or listing or only_id is not None):
        raise UserError("name the keys, or pass --all; --list shows what is kept")
    found = [
        row for row in store.find([key_bytes(key) for key in keys or ()], db) if only_id in (None, row.id)
    ]
    if not (listing or discard):
        found = list({(row.db, row.key): row for row in found}.values())  # each key's newest
    listing = listing or (dry_run and bool(found))
    if listing and as_json:
        print_json([row._asdict() for row in found])
    elif listing:
        rows = [(r.id, human_time(r.timestamp_us), r.reason, r.db, r.key, human_size(r.size)) for r in found]
        print_table(("id", "time", "reason", "db", "key", "size"), rows)
    elif not found:
        raise UserError(
            f"site {settings.site} keeps no such value; a value is kept at the site where it lost"
        )
    elif discard:
        confirm(f"Remove {len(found)} kept values for good?", yes)
        store.remove(found)
        print_json({"discarded": len(found)}) if as_json else say(f"Removed {len(found)} kept values.")
    else:
        confirm(f"Overwrite {len(found)} keys at every site? Their present values are kept.", yes)
        asyncio.run(restore_losers(settings, found))
        print_json({"restored": len(found)}) if as_json else say(f"Restored {len(found)} keys.")
