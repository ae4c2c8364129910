"""Parsers of single values.

Each takes what TOML gave or the text of an environment variable. Each raises ValueError with the rest of a
sentence that starts with the setting's name. None repeats the value: it may be a misplaced password.
"""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rreplay.config.model import Address, Redis

Parser = Callable[[object], Any]

_NUMBER = r"(\d{1,18}(?:\.\d+)?)"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600}
_SECONDS |= {"hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("must be text in quotes, and not empty")
    return str(value)


def path(value: object) -> Path:
    if not text(value).isprintable():
        raise ValueError("has a control character; write a path with backslashes in single quotes")
    try:
        return Path(text(value)).expanduser()
    except RuntimeError:
        raise ValueError("starts with an unknown home directory; write the path in full") from None


def site_name(value: object) -> str:
    name = text(value)
    if "/" in name or not name.isprintable() or name != name.strip() or len(name.encode()) > 64:
        raise ValueError('must be a name of up to 64 bytes without "/", control characters or outer spaces')
    return name


def boolean(value: object) -> bool:
    if (parsed := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise ValueError("must be true or false")
    return parsed


def integer(minimum: int) -> Parser:
    def parse(value: object) -> int:
        if not re.fullmatch(r"\d{1,18}", str(value).strip()) or int(str(value)) < minimum:
            raise ValueError(f"must be a whole number, {minimum} or more")
        return int(str(value))

    return parse


def one_of(*choices: str) -> Parser:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError("must be one of " + ", ".join(f'"{each}"' for each in choices))
        return choice

    return parse


def size(value: object) -> int:
    """Units are powers of 1024, as `gb` is in redis.conf."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError('must be a size such as "512mb" or "4 GiB"')
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def ring_size(value: object) -> int:
    if size(value) < 4 << 20:
        raise ValueError('must be "4mb" or more')
    return size(value)


def disk_budget(value: object) -> int | None:
    """A number that lacks its unit would have the rings erase what other sites still need."""
    return ring_size(value) if size(value) else None


def rate(value: object) -> int | None:
    written = str(value).strip()
    if bits := re.fullmatch(_NUMBER + r"\s*([kmg])bit(?:/s)?", written.lower()):
        return int(float(bits[1]) * 1000 ** " kmg".index(bits[2]) / 8) or None
    if re.search(r"[KMG]b(/s)?$", written):
        raise ValueError('could mean bits or bytes; write it like "10 MB/s" or "80 Mbit/s"')
    try:
        return size(written.removesuffix("/s")) or None
    except ValueError:
        raise ValueError('must be a rate such as "10 MB/s" or "80 Mbit/s"') from None


def duration(value: object) -> float:
    written = str(value).strip().lower()
    if re.fullmatch(_NUMBER, written):
        return float(written)
    part = _NUMBER + " *(" + "|".join(sorted(_SECONDS, key=len, reverse=True)) + ")s? *"
    # "1M" is a month in some tools and a minute in others.
    if not re.fullmatch(f"(?:{part})+", written) or re.search(r"M(?![A-Za-z])", str(value)):
        raise ValueError('must be a duration such as "30s", "5m" or "1h30m"')
    return float(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, written)))


def address(default_port: int) -> Callable[[object], Address]:
    def parse(value: object) -> Address:
        match = re.fullmatch(
            r"(?:\[([0-9a-fA-F:.]+(?:%\w+)?)\]|((?:[\w-]{1,63}(?:\.|(?![\w-])))+))(?::(\d{1,5}))?",
            str(value).strip(),
        )
        # A bare number is a port to the user, and an IPv4 address to the resolver.
        if not isinstance(value, str) or not match or (match[2] or "").isdigit():
            raise ValueError(f'must be like "host:{default_port}" or "[::1]:{default_port}"')
        port = int(match[3] or default_port)
        if not 0 < port < 65536:
            raise ValueError("must have a port from 1 to 65535")
        return match[1] or match[2], port

    return parse


class Variable(str):
    """An environment variable's text, which can spell a list."""


def items(value: object) -> list[object]:
    """A TOML array, one item alone, or a variable's TOML text or words between commas."""
    if not isinstance(value, Variable):
        return value if isinstance(value, list) else [value]
    if re.match(r"""\s*\[\s*(["'{\]]|[\d\s,]+\]\s*$)""", value):
        try:
            return list(tomllib.loads(f"items = {value}")["items"])
        except tomllib.TOMLDecodeError:
            raise ValueError('must be a list such as ["a", "b"]') from None
    return [word.strip() for word in value.split(",")]


def list_of(parse_item: Parser) -> Parser:
    return lambda value: tuple(map(parse_item, items(value)))


def redis_url(value: object) -> Redis:
    scheme, _, rest = text(value).strip().partition("://")
    scheme = scheme.lower()
    if scheme not in ("redis", "rediss", "redis+sentinel", "rediss+sentinel"):
        raise ValueError("must start with redis://, rediss://, redis+sentinel:// or rediss+sentinel://")
    # Split at the last "@" first, so that a password may hold "/", "#", "?" and "@" unescaped.
    credentials, _, location = rest.rpartition("@")
    username, colon, password = credentials.partition(":")
    if username and not colon:
        raise ValueError(
            'needs a ":" before the password, as in redis://:password@host or user:password@host'
        )
    if "?" in location:
        raise ValueError('takes no "?" options; use rediss://, [redis_tls] and redis_password instead')
    hosts, _, tail = location.partition("/")
    sentinel = scheme.endswith("+sentinel")
    if sentinel:
        master_name, _, tail = tail.partition("/")
        if not master_name:
            raise ValueError("must end with the master's name, as in redis+sentinel://host:26379/mymaster")
    if tail not in ("", "0"):
        raise ValueError("must not name a database: all replicate, unless [filter] has `databases`")
    try:
        addresses = tuple(map(address(26379 if sentinel else 6379), hosts.split(",")))
    except ValueError as error:
        raise ValueError(f"has a wrong address, which {error}") from None
    return Redis(
        kind="sentinel" if sentinel else "direct",
        addresses=addresses,
        master_name=unquote(master_name) if sentinel else None,
        username=unquote(username) or None,
        password=_password(password) or None,
        tls=scheme.startswith("rediss"),
    )


def _password(escaped: str) -> str:
    try:
        return unquote(escaped, errors="strict")
    except UnicodeDecodeError:
        raise ValueError('has a "%" in its password; write it as %25, or use redis_password') from None
