from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, print_table, say

_TIMEOUT_S = 30.0


def handover(config: ConfigOption = DEFAULT_CONFIG, json: JsonOption = False) -> None:
    """Pass this agent's shards to the site's other agents. It stands by until it is restarted."""
    report = ask_one(locate(config), "handover", timeout=_TIMEOUT_S)
    if json:
        print_json(report)
    elif report["shards"]:
        print_table(("shard", "lease holder"), ((row["shard"], row["holder"]) for row in report["shards"]))
    else:
        say("This agent holds no shard.")
