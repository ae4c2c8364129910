from typing import Annotated, Any

import typer

from rreplay.agent.console.client import ask, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import escape, note, print_json, say
from rreplay.errors import UserError

EQUAL, DIFFERENT, UNKNOWN = range(3)

SitesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[SITE]...", help="Default: all.", show_default=False)
]


def verify(
    sites: SitesArgument = None, as_json: JsonOption = False, config: ConfigOption = DEFAULT_CONFIG
) -> None:
    """Compare this site with others. Exits 0 when equal, 1 when different and 2 when it could not tell."""
    results: list[dict[str, Any]] = []
    differences: list[dict[str, Any]] = []
    failure = None
    try:
        settings = locate(config)
        for kind, value in ask(settings, "verify", {"sites": sites or []}):
            if kind == "result":
                results.append(value)
                note(summary(value))
                continue
            site, found = value
            hows = {"only here": f"only at {settings.site}", "only there": f"only at {site}"}
            for db, key, how in found:
                if as_json:
                    differences.append({"site": site, "db": db, "key": key, "how": hows.get(how, how)})
                else:
                    say(f"{escape(key)}  db {db}  {hows.get(how, f'differs from {site}')}")
    except UserError as error:
        note(f"rreplay: {(failure := str(error))}")
    outcomes = {result["result"] for result in results}
    code = DIFFERENT if "different" in outcomes else UNKNOWN if failure or "unknown" in outcomes else EQUAL
    if as_json:
        outcome = ("equal", "different", "unknown")[code]
        print_json({"result": outcome, "error": failure, "sites": results, "differences": differences})
    raise typer.Exit(code)


def summary(result: dict[str, Any]) -> str:
    if result["error"]:
        return f"{result['site']}: could not tell: {result['error']}"
    verdict = f"{result['differing']:,} keys differ" if result["differing"] else "equal"
    return f"{result['site']}: {verdict} ({result['keys']:,} compared, {result['in_flight']:,} being written)"
