from typing import Annotated

import typer

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, seconds
from rreplay.cli.output import print_json, say
from rreplay.errors import UserError

_GRACE_S = 10.0


def wait(
    to: Annotated[str, typer.Option("--to", metavar="SITE", help="The site that must have the writes.")],
    config: ConfigOption = DEFAULT_CONFIG,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Give up, and exit with 1.")] = "60s",
    json: JsonOption = False,
) -> None:
    """Return once everything written here so far is applied at another site."""
    from rreplay.cli.client import ask_one
    from rreplay.config import load_config

    timeout_s = seconds(timeout, "--timeout")
    result = ask_one(load_config(config), "wait", {"site": to, "timeout_s": timeout_s}, timeout_s + _GRACE_S)
    if json:
        print_json(result)
    if not result["arrived"]:
        cause = (
            "this site's own writes were not all read"
            if result["position"] is None
            else f"{to} was still behind"
        )
        raise UserError(f"after {timeout}, {cause}; `rreplay status` says why")
    if not json:
        say(f"Everything written so far is at {to}.")
