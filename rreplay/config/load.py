"""Read a config file, and check the settings that depend on one another."""

import os
import tomllib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rreplay.config.model import Config, Filter, Location, Peer, Redis, RedisTls, Route, Tls
from rreplay.config.schema import SCHEMA, overlay_environment, parse
from rreplay.errors import UserError

MIN_SECRET_LENGTH = 32


def load_config(path: Path) -> Config:
    """The settings in `path`, under those in the environment. Relative paths start at the file's folder."""
    path = path.absolute()
    document = _read(path, "the config")
    try:
        settings = parse(tomllib.loads(document), SCHEMA)
        return _build(settings, path)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{path} is not valid TOML: {error}; write lines like site = "eu"') from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def load_location(path: Path) -> Location | None:
    """Where the file says that its agent is, however wrong the rest. None if it does not say so outright."""
    path = path.absolute()
    try:
        document = tomllib.loads(_read(path, "the config"))
        settings = parse({name: document[name] for name in ("site", "data_dir") if name in document}, SCHEMA)
        overlay_environment(settings, os.environ)
        return Location(path, settings["site"], path.parent / settings["data_dir"])
    except (UserError, tomllib.TOMLDecodeError, KeyError):
        return None


def _read(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(
            f"cannot read {what} {path}: {error.strerror}; check the path and its owner"
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{what} {path} is not UTF-8 text; save it as UTF-8") from None


def _build(settings: dict[str, Any], path: Path) -> Config:
    private_files = [path] if _holds_secret(settings) else []
    overlay_environment(settings, os.environ)
    for name, example in (("site", "eu"), ("redis", "redis://127.0.0.1:6379")):
        if name not in settings:
            raise UserError(f'{name} is missing; add a line like {name} = "{example}"')
    _anchor_paths(settings, path.parent)
    private_files += [settings[name] for name in ("secret_file", "old_secret_file") if name in settings]
    settings["secrets"] = _take_secrets(settings)
    settings["redis"] = _take_redis(settings)
    settings["redis_tls"] = RedisTls(**settings.get("redis_tls", {}))
    if "tls" in settings:
        if missing := [name for name in SCHEMA["tls"] if name not in settings["tls"]]:
            raise UserError(f"[tls] lacks {' and '.join(missing)}; give all three files, or remove the table")
        settings["tls"] = Tls(**settings["tls"])
    for name in ("include", "databases"):
        if settings.get("filter", {}).get(name) == ():
            raise UserError(f"filter.{name} is empty, which could mean all or none; list some, or remove it")
    settings["filter"] = Filter(**settings.get("filter", {}))
    settings["peers"] = {name: Peer(**peer) for name, peer in settings.get("peers", {}).items()}
    settings["routes"] = tuple(
        _route(route, number, settings.get("rollback", False))
        for number, route in enumerate(settings.get("routes", ()), 1)
    )
    warnings = [
        f"other users can read the secrets in {file}; run chmod 600 on it"
        for file in private_files
        if file.stat().st_mode & 0o044
    ]
    config = Config(path=path, warnings=tuple(warnings), **settings)
    _check(config)
    return config


def _holds_secret(settings: dict[str, Any]) -> bool:
    in_url = "redis" in settings and settings["redis"].password
    return bool(in_url or settings.keys() & {"secret", "old_secret", "redis_password", "sentinel_password"})


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    for name in ("data_dir", "secret_file", "old_secret_file"):
        if name in settings:
            settings[name] = folder / settings[name]
    for table in ("tls", "redis_tls"):
        for name, file in settings.get(table, {}).items():
            settings[table][name] = file = folder / file
            if not os.path.isfile(file) or not os.access(file, os.R_OK):
                raise UserError(f"cannot read {table}.{name} {file}; check the path and its owner")


def _take_secrets(settings: dict[str, Any]) -> tuple[str, ...]:
    current, old = _take_secret(settings, "secret"), _take_secret(settings, "old_secret")
    if not current and (old or "tls" not in settings):
        raise UserError(
            "the secret is missing; make one with `openssl rand -hex 32` and give it to every site "
            "as secret, secret_file or RREPLAY_SECRET"
        )
    return tuple(dict.fromkeys(secret for secret in (current, old) if secret))


def _take_secret(settings: dict[str, Any], name: str) -> str | None:
    secret: str | None = settings.pop(name, None)
    if file := settings.pop(f"{name}_file", None):
        if secret:
            raise UserError(f"both {name} and {name}_file are set; remove one")
        secret = _read(file, f"{name}_file")
    if secret is None:
        return None
    if len(secret := secret.strip()) < MIN_SECRET_LENGTH:
        raise UserError(
            f"{name} is shorter than {MIN_SECRET_LENGTH} characters; make one with `openssl rand -hex 32`"
        )
    return secret


def _take_redis(settings: dict[str, Any]) -> Redis:
    names = ("redis_username", "redis_password", "sentinel_username", "sentinel_password")
    overrides = {name.removeprefix("redis_"): settings.pop(name) for name in names if name in settings}
    redis: Redis = replace(settings["redis"], **overrides)
    return redis


def _route(route: dict[str, Any], number: int, site_rollback: bool) -> Route:
    if "keys" not in route:
        raise UserError(f'routes[{number}] lacks keys; add a glob like keys = "eu:*"')
    if not route.get("sites") and not route.get("sites_from_key"):
        raise UserError(f'routes[{number}] names no site; add sites = ["eu"] or sites_from_key = true')
    if route.get("sites") and route.get("sites_from_key"):
        raise UserError(f"routes[{number}] has both sites and sites_from_key; remove one")
    return Route(**{"rollback": site_rollback, **route})


def _check(config: Config) -> None:
    if config.site in config.peers:
        raise UserError(f"peers.{config.site} has this site's own name; give each site a name of its own")
    if config.listen == config.http:
        raise UserError("listen and http are the same address; give them different ports")
    if config.redis_tls != RedisTls() and not config.redis.tls:
        raise UserError("[redis_tls] is set but the redis address is plain text; start it with rediss")
    if config.redis_tls.key_file and not config.redis_tls.cert_file:
        raise UserError("[redis_tls] has key_file alone; add cert_file")
    if config.advertise and config.advertise[0] in ("0.0.0.0", "::"):
        raise UserError("advertise cannot be dialled; give this host's own name or address")
    if not config.max_clock_skew:
        raise UserError('max_clock_skew is zero, which no two clocks meet; use a duration such as "60s"')
