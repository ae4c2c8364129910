from typing import Any

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, DryRunOption, JsonOption, YesOption
from rreplay.cli.output import confirm, note, print_json, print_table, say


def reconcile(
    config: ConfigOption = DEFAULT_CONFIG,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Compare the sites' logs, have them fetch what they lack, and settle writes that missed their quorum."""
    settings = locate(config)
    result = ask_one(settings, "reconcile", dry_run or (False if yes else "if any failed"), timeout=None)
    if result["dry_run"] and not dry_run:
        if not json:
            _show(result)
        failed = sum(entry["outcome"] == "failed" for entry in result["entries"])
        confirm(f"{failed:,} writes cannot reach their quorum. Undo those for which rollback is on?")
        result = ask_one(settings, "reconcile", False, timeout=None)
    (print_json if json else _show)(result)


def _show(result: dict[str, Any]) -> None:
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
