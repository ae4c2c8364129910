"""What an agent needs of Redis's access control."""

from rreplay.config import Config
from rreplay.core.effects import OWN_PREFIX

COMMANDS = (
    *("psync", "replconf", "info", "time", "ping", "select", "command", "client|setname", "config|get"),
    *("eval", "evalsha", "psubscribe", "ssubscribe", "spublish"),
)
CLUSTER_COMMANDS = ("asking", "cluster|nodes", "cluster|myid")
DATA_SAMPLES = ("set", "del", "hset", "hget", "restore", "dump", "scan", "pexpireat", "rpush", "xadd")
"""Enough of the data commands to tell whether a user has their categories."""

# A remote flush is applied key by key, so the agent never needs these.
_NEVER = ("flushall", "flushdb", "swapdb", "migrate", "keys")
_OWN = OWN_PREFIX.decode() + "*"


def _patterns(globs: tuple[str, ...]) -> list[str]:
    # An ACL's pattern can hold no white space, and should hold no quote.
    return ["".join("?" if c.isspace() or c in "'\"" else c for c in glob) for glob in globs]


def acl_rules(config: Config, cluster: bool, config_set: bool) -> list[str]:
    include = config.filter.include
    keys = [_OWN, *_patterns(include)] if include and "*" not in include else ["*"]
    channels = ["__keyevent@*__:expired", "__keyevent@*__:evicted", _OWN, *_patterns(config.publish)]
    commands = [*COMMANDS, *(CLUSTER_COMMANDS if cluster else ())]
    commands += ["publish"] * bool(config.publish) + ["config|set"] * config_set
    commands += ["wait"] * bool(config.ship_after_replicas)
    return [
        *(f"~{pattern}" for pattern in keys),
        *(["&*"] if "*" in channels else (f"&{pattern}" for pattern in channels)),
        *("+@read", "+@write"),
        *(f"-{command}" for command in _NEVER),
        *(f"+{command}" for command in commands),
    ]
