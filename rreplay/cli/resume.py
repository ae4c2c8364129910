from typing import Annotated

import typer

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, say


def resume(
    site: Annotated[str, typer.Argument(metavar="SITE")],
    config: ConfigOption = DEFAULT_CONFIG,
    json: JsonOption = False,
) -> None:
    """Let the links to a paused peer come up again."""
    ask_one(locate(config), "resume", site)
    if json:
        print_json({"site": site, "paused": False})
    else:
        say(f"This site no longer pauses its links to {site}.")
