"""Which settings exist, and how a file and the environment fill them."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from rreplay.config import values as v
from rreplay.errors import UserError

_GLOBS = v.list_of(v.text)
_DATABASES = v.list_of(v.integer(0))
_TLS_FILES = {"ca_file": v.path, "cert_file": v.path, "key_file": v.path}

# A function parses a value, a dict is a table, a list an array of tables, and "*" stands for a site's name.
SCHEMA: dict[str, Any] = {
    "site": v.site_name,
    "redis": v.redis_url,
    "redis_username": v.text,
    "redis_password": v.text,
    "sentinel_username": v.text,
    "sentinel_password": v.text,
    "redis_tls": _TLS_FILES,
    "listen": v.address(7400),
    "http": v.address(9400),
    "advertise": v.address(7400),
    "data_dir": v.path,
    "processes": v.integer(0),
    "secret": v.text,
    "secret_file": v.path,
    "old_secret": v.text,
    "old_secret_file": v.path,
    "tls": _TLS_FILES,
    "backlog_size": v.ring_size,
    "disk_budget": v.disk_budget,
    "retention": v.duration,
    "flush": v.one_of("db", "all", "none"),
    "verify_interval": v.duration,
    "write_quorum": v.integer(1),
    "max_clock_skew": v.duration,
    "read_only": v.boolean,
    "ship_after_replicas": v.integer(0),
    "notifications": v.integer(0),
    "rollback": v.boolean,
    "refusal_timeout": v.duration,
    "first_contact_winner": v.site_name,
    "sync_rate": v.rate,
    "publish": _GLOBS,
    "filter": {
        "include": _GLOBS,
        "exclude": _GLOBS,
        "databases": _DATABASES,
        "exclude_databases": _DATABASES,
    },
    "routes": [
        {"keys": v.text, "sites": v.list_of(v.site_name), "sites_from_key": v.boolean, "rollback": v.boolean}
    ],
    "peers": {
        "*": {
            "addresses": v.list_of(v.address(7400)),
            "direction": v.one_of("both", "send", "receive"),
            "bandwidth": v.rate,
        }
    },
    "log_format": v.one_of("text", "json"),
    "log_level": v.one_of("debug", "info", "warning", "error"),
}

_PREFIX = "RREPLAY_"
_OF_KUBERNETES = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")  # it sets these for a Service named rreplay...


def parse(value: object, schema: Any, name: str = "") -> Any:
    """Check `value` against a part of the schema. `name` is its dotted name, for messages."""
    try:
        if isinstance(schema, list):
            entries = enumerate(v.items(value), 1)
            return [parse(entry, schema[0], f"{name}[{number}]") for number, entry in entries]
        if not isinstance(schema, dict):
            return schema(value)
        if not isinstance(value, dict):
            example = f"[{name}.NAME]" if "*" in schema else "the settings " + ", ".join(schema)
            raise ValueError(f"must be a table, with {example}")
    except ValueError as error:
        raise UserError(f"{name} {error}") from None
    return {key: parse(item, _member(schema, key, name), _dotted(name, key)) for key, item in value.items()}


def overlay_environment(settings: dict[str, Any], environment: Mapping[str, str]) -> None:
    """Put RREPLAY_* variables over parsed `settings`. An empty variable is unset."""
    variables = {name: value for name, value in environment.items() if name.startswith(_PREFIX) and value}
    for secret in ("secret", "old_secret"):
        if variables.keys() & {_PREFIX + secret.upper(), f"{_PREFIX}{secret.upper()}_FILE"}:
            settings.pop(secret, None)
            settings.pop(f"{secret}_file", None)
    for variable, value in sorted(variables.items()):
        words = variable.removeprefix(_PREFIX).lower().split("__")
        if words[0] in SCHEMA:
            _assign(settings, words, value, variable)
        elif not _OF_KUBERNETES.search(variable) and (meant := _meant(words)):
            # Ignoring it could lift a filter.
            raise UserError(f"{variable} is no setting; did you mean {_PREFIX}{meant.upper()}?")


def _meant(words: list[str]) -> str | None:
    """The setting that a variable's name looks like a slip for."""
    table, _, rest = words[0].partition("_")
    if rest and isinstance(SCHEMA.get(table), dict):
        return "__".join([table, rest, *words[1:]])
    if words[0] in SCHEMA["filter"]:
        return f"filter__{words[0]}"
    nearest = _nearest(words[0], SCHEMA, cutoff=0.8) or (table if table in SCHEMA else None)
    return nearest and "__".join([nearest, *words[1:]])


def _assign(table: dict[str, Any], words: list[str], value: str, variable: str) -> None:
    schema: Any = SCHEMA
    for depth, word in enumerate(words, 1):
        if not isinstance(schema, dict):
            raise UserError(f"{variable} is no setting; set {_PREFIX}{'__'.join(words[: depth - 1]).upper()}")
        # A variable's name cannot spell "us-East", so match the peers that the file has.
        key = next((key for key in table if key.lower().replace("-", "_").replace(".", "_") == word), word)
        schema = _member(schema, key, variable)
        if depth == len(words):
            table[key] = parse(v.Variable(value), schema, variable)
        elif isinstance(schema, dict):
            table = table.setdefault(key, {})


def _member(schema: dict[str, Any], key: str, table_name: str) -> Any:
    if "*" in schema:
        parse(key, v.site_name, f"{key!r} in {table_name}")
        return schema["*"]
    if key in schema:
        return schema[key]
    if table_name and key in SCHEMA and not _nearest(key, schema, cutoff=0.8):
        fix = "move it above the first [table]"
    elif nearest := _nearest(key, schema, cutoff=0.5):
        fix = f"did you mean {nearest}?"
    else:
        fix = "remove it, or see docs/configuration.md"
    raise UserError(f"unknown setting {key!r}{table_name and f' in {table_name}'}; {fix}")


def _nearest(word: str, names: Iterable[str], cutoff: float) -> str | None:
    return next(iter(get_close_matches(word.lower(), list(names), n=1, cutoff=cutoff)), None)


def _dotted(table_name: str, key: str) -> str:
    return f"{table_name}.{key}" if table_name else key
