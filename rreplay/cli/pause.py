from typing import Annotated

import typer

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, say


def pause(
    site: Annotated[str, typer.Argument(metavar="SITE")],
    config: ConfigOption = DEFAULT_CONFIG,
    json: JsonOption = False,
) -> None:
    """Close the links to a peer until `resume`, also across restarts. Writes wait in the rings."""
    from rreplay.cli.client import ask_one
    from rreplay.config import load_config

    ask_one(load_config(config), "pause", site)
    if json:
        print_json({"site": site, "paused": True})
    else:
        say(f"Paused the links to {site}. Writes still take any other path, or else wait in the rings.")
