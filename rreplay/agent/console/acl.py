"""What an agent needs of Redis's access control."""

from rreplay.config import Config
from rreplay.core.effects import OWN_PREFIX

_KEY = OWN_PREFIX.decode()

# Each with arguments that fit it, for asking Redis whether it would be allowed.
COMMANDS = {
    **dict.fromkeys(("replconf", "info", "time", "ping", "command"), ""),
    **dict.fromkeys(("select", "client|setname", "config|get"), "0"),
    **dict.fromkeys(("psync", "eval", "evalsha"), "0 0"),
    **dict.fromkeys(("multi", "exec", "unwatch", "function|list"), ""),
    "watch": _KEY,
    "psubscribe": "__keyevent@*__:expired",
    "ssubscribe": _KEY,
    "spublish": f"{_KEY} 0",
}
CLUSTER_COMMANDS = dict.fromkeys(("asking", "cluster|nodes", "cluster|myid"), "")
DATA_SAMPLES = {
    **dict.fromkeys(("del", "dump", "scan"), _KEY),
    **dict.fromkeys(("set", "hget", "pexpireat", "rpush"), f"{_KEY} 0"),
    **dict.fromkeys(("hset", "restore", "zadd"), f"{_KEY} 0 0"),
    "xadd": f"{_KEY} * 0 0",
}
"""Enough of the data commands to tell whether a user has their categories."""

# A remote flush is applied key by key, so the agent never needs these.
_NEVER = ("flushall", "flushdb", "swapdb", "migrate", "keys")
_EVENTS = [f"__keyevent@*__:{event}" for event in ("expired", "evicted", "hexpired")]
_OWN = _KEY + "*"


def _patterns(globs: tuple[str, ...]) -> list[str]:
    # An ACL's pattern can hold no white space, and should hold no quote.
    return ["".join("?" if c.isspace() or c in "'\"" else c for c in glob) for glob in globs]


def acl_rules(config: Config, cluster: bool, config_set: bool) -> list[str]:
    include = config.filter.include
    keys = [_OWN, *_patterns(include)] if include and "*" not in include else ["*"]
    channels = [*_EVENTS, _OWN, *_patterns(config.publish)]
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
