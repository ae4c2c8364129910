from typing import Annotated

import typer

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, say


def pause(
    site: Annotated[str, typer.Argument(metavar="SITE")],
    config: ConfigOption = DEFAULT_CONFIG,
    json: JsonOption = False,
) -> None:
    """Close the links to a peer until `resume`, also across restarts. Writes wait in the rings."""
    ask_one(locate(config), "pause", site)
    if json:
        print_json({"site": site, "paused": True})
    else:
        say(f"Paused the links to {site}. Writes still take any other path, or else wait in the rings.")
