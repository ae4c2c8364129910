from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import note, print_json, say


def promote(config: ConfigOption = DEFAULT_CONFIG, json: JsonOption = False) -> None:
    """Make this read-only site a writer, once it has all that the other sites got from a lost one."""
    result = ask_one(locate(config), "promote", timeout=None)
    if json:
        print_json(result)
        return
    say(f"Site {result['site']} is a writer. Frames collected first: {result['frames_collected']}.")
    say("Remove read_only from its config when convenient.")
    if result["unreachable"]:
        note(
            f"Not reached, so what only they hold comes when they return: {', '.join(result['unreachable'])}"
        )
    if result["no_path_to"]:
        note(f"One-way links keep its writes from {', '.join(result['no_path_to'])}; change their direction")
