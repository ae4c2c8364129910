from typing import Annotated

import typer

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, DryRunOption, JsonOption, YesOption
from rreplay.cli.output import confirm, print_json, say


def forget(
    site: Annotated[str, typer.Argument(help="The site to retire.")],
    config: ConfigOption = DEFAULT_CONFIG,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Retire a site everywhere, so that no other site waits for it. Its data stays."""
    settings = locate(config)
    result = ask_one(settings, "forget", [site, True])
    if not dry_run:
        if result["was_reachable"]:
            confirm(f"Site {site} is running. Cut it off from every other site?", yes)
        else:
            confirm(f"Forget site {site} everywhere? No site will keep writes for it any more.", yes)
        result = ask_one(settings, "forget", [site, False])
    if json:
        print_json(result)
        return
    say(f"Site {site} {'would be' if dry_run else 'is'} forgotten.")
    if result["was_reachable"]:
        say("Its agents are running, and a forgotten site's are refused. One that restarts joins again.")
    if result["configured_at"]:
        say(f"Remove it from [peers] at: {', '.join(result['configured_at'])}")
