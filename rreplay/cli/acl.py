import hashlib
from typing import Annotated

import typer

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import escape, note, print_json
from rreplay.config import load_config

# `reset` would also drop a password that only the agent's environment has, and may grant every channel.
_CLEARED = ("resetkeys", "resetchannels", "clearselectors", "-@all")


def acl(
    config: ConfigOption = DEFAULT_CONFIG,
    cluster: Annotated[bool, typer.Option("--cluster", help="The site is a Redis Cluster.")] = False,
    config_set: Annotated[
        bool, typer.Option(help="Leave CONFIG SET out only if you set notify-keyspace-events.")
    ] = True,
    json: JsonOption = False,
) -> None:
    """Print the least Redis ACL that this config needs. Pipe it to redis-cli."""
    from rreplay.agent.console.acl import acl_rules

    settings = load_config(config)
    user, password = settings.redis.username or "rreplay", settings.redis.password
    if user == "default":  # the applications' user, most likely
        user = "rreplay"
    login = ["resetpass", f"#{hashlib.sha256(password.encode()).hexdigest()}"] if password else []
    rules = [*_CLEARED, "on", *login, *acl_rules(settings, cluster, config_set)]
    if json:
        print_json({"user": user, "rules": rules})
    else:
        print("ACL SETUSER", *(escape(word.encode()) for word in (user, *rules)))
    if not password or user != settings.redis.username:
        note(f'Set redis_username = "{user}" and a redis_password in the config, and print this again.')
