"""`rreplay reconcile`."""

from typing import Any

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, DryRunOption, JsonOption
from rreplay.cli.output import note, print_json, print_table, say


def reconcile(
    config: ConfigOption = DEFAULT_CONFIG, dry_run: DryRunOption = False, json: JsonOption = False
) -> None:
    """Compare the sites' logs, have them fetch what they lack, and settle writes that missed their quorum."""
    from rreplay.cli.client import ask_one
    from rreplay.config import load_config

    result = ask_one(load_config(config), "reconcile", dry_run, timeout=None)
    if json:
        print_json(result)
        return
    logs = [
        (name, o["last"], o["write_quorum"], _by_site(o["highest"])) for name, o in result["origins"].items()
    ]
    print_table(("origin", "last", "quorum", "highest"), logs)
    say()
    if entries := result["entries"]:
        rows = [
            (e["origin"], e["seq"], e["key_id"], _by_site(e["states"]), e["outcome"], e["action"])
            for e in entries
        ]
        print_table(("origin", "seq", "key id", "states", "outcome", "action"), rows)
    else:
        say("No site that answered has refused an entry.")
    for shard, why in result["skipped"].items():
        note(f"Skipped the log of {shard}: {why}")


def _by_site(values: dict[str, Any]) -> str:
    return " ".join(f"{site}={'unknown' if value is None else value}" for site, value in values.items())
