import time
from typing import Annotated

import typer

from rreplay.agent.console.client import AgentDown, ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, seconds
from rreplay.cli.output import note, print_json, say
from rreplay.errors import UserError

_GRACE_S = 10.0
_START_S = 5.0  # a script may call this straight after it has started the agent


def wait(
    to: Annotated[str, typer.Option("--to", metavar="SITE", help="The site that must have the writes.")],
    config: ConfigOption = DEFAULT_CONFIG,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Give up, and exit with 1.")] = "60s",
    json: JsonOption = False,
) -> None:
    """Return once everything written here so far is applied at another site."""
    timeout_s = seconds(timeout, "--timeout")
    settings, began = locate(config), time.monotonic()
    result, told = None, False
    while result is None:
        left_s = began + timeout_s - time.monotonic()
        try:
            result = ask_one(settings, "wait", {"site": to, "timeout_s": left_s}, max(0, left_s) + _GRACE_S)
        except AgentDown:
            if left_s <= 0:
                raise
            if not told and time.monotonic() - began > _START_S:
                note(f"The agent of site {settings.site} is not running. Waiting for it too.")
                told = True
            time.sleep(0.1)
    if json:
        print_json(result)
    if not result["arrived"]:
        cause = (
            "this site's own writes were not all read"
            if result["position"] is None
            else f"{to} was still behind or had refused a write"
        )
        raise UserError(f"after {timeout}, {cause}; `rreplay status` says why")
    if not json:
        say(f"Everything written so far is at {to}.")
