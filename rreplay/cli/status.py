from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption


def status(config: ConfigOption = DEFAULT_CONFIG, json: JsonOption = False) -> None:
    """Say whether this site is caught up, and if not, why and until when."""
    from rreplay.cli.client import ask_one
    from rreplay.cli.output import print_json
    from rreplay.config import load_config

    print_json(ask_one(load_config(config), "status"))
