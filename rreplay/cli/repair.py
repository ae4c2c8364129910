from typing import Annotated, Any

import typer

from rreplay.agent.console.client import ask, ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, DryRunOption, JsonOption, YesOption
from rreplay.cli.output import confirm, note, print_json, print_table, say
from rreplay.cli.verify import UNKNOWN, SitesArgument, summary

_KEYS_PER_REQUEST = 20_000
_FIELDS = ("db", "key", "winner", "reason", "deletes", "losers")


def repair(
    sites: SitesArgument = None,
    truth: Annotated[str | None, typer.Option("--from", metavar="SITE", help="This site's keys win.")] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Find the keys that differ, and send the right copy of each. Losing values are kept."""
    from rreplay.repair.choice import CERTAIN

    settings = locate(config)
    ask_one(settings, "repair.plan", {"keys": [], "truth": truth})  # a wrong name fails before the long part
    differing, results = set(), []
    for kind, value in ask(settings, "verify", {"sites": sites or []}):
        if kind == "result":
            results.append(value)
            note(summary(value))
        else:
            differing |= {(db, key) for db, key, _ in value[1]}
    mends: list[Any] = []
    for keys in _slices(sorted(differing)):
        mends += ask_one(settings, "repair.plan", {"keys": keys, "truth": truth}, None)
    rows = [dict(zip(_FIELDS, mend, strict=True)) for mend in mends]
    certain = [row for row in rows if row["reason"] in CERTAIN]
    guessed = [row for row in rows if row["reason"] not in CERTAIN]
    if not as_json:
        _show("The winner is known:", certain)
        _show("No record says which copy is right:", guessed)
    repaired = 0
    if mends and not dry_run:
        confirm(
            f"Repair {len(rows):,} keys, {sum(row['deletes'] for row in rows):,} of them by deleting?", yes
        )
        repaired = sum(ask_one(settings, "repair.apply", some, None) for some in _slices(mends))
    if left := len(differing) - len(mends):
        note(f"{left:,} keys are left: they agree by now, or no link leads from the winner to the loser.")
    if as_json:
        print_json({"sites": results, "known": certain, "no_record": guessed, "repaired": repaired})
    else:
        say(f"Would repair {len(mends):,} keys." if dry_run else f"Repaired {repaired:,} keys.")
    if any(result["error"] for result in results):
        raise typer.Exit(UNKNOWN)


def _slices(items: list[Any]) -> list[list[Any]]:
    return [items[at : at + _KEYS_PER_REQUEST] for at in range(0, len(items), _KEYS_PER_REQUEST)]


def _show(title: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        say(title)
        print_table(
            ("db", "key", "winner", "reason", "action", "at"),
            [
                (
                    r["db"],
                    r["key"],
                    r["winner"],
                    r["reason"],
                    "delete" if r["deletes"] else "copy",
                    ", ".join(r["losers"]),
                )
                for r in rows
            ],
        )
