"""`rreplay forget`."""

from typing import Annotated

import typer

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, say


def forget(
    site: Annotated[str, typer.Argument(help="The site to retire.")],
    config: ConfigOption = DEFAULT_CONFIG,
    json: JsonOption = False,
) -> None:
    """Retire a site everywhere, so that no other site waits for it. Its data stays."""
    from rreplay.cli.client import ask_one
    from rreplay.config import load_config

    result = ask_one(load_config(config), "forget", site)
    if json:
        print_json(result)
        return
    say(f"Site {site} is forgotten.")
    if result["was_reachable"]:
        say("Its agents are running and are now refused. One that restarts joins again.")
    if result["configured_at"]:
        say(f"Remove it from [peers] at: {', '.join(result['configured_at'])}")
