import json as json_text
import os
import secrets
import shlex
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from rreplay.cli.options import DryRunOption, JsonOption
from rreplay.cli.output import print_json, say
from rreplay.config import values
from rreplay.config.schema import parse
from rreplay.errors import UserError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class _Site(NamedTuple):
    name: str
    redis: str
    host: str
    port: int
    http_port: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def init(
    sites: Annotated[
        list[str], typer.Argument(metavar="SITE[=REDIS_URL]...", help="Default URL: redis://127.0.0.1:6379.")
    ],
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host", metavar="SITE=HOST[:PORT]", help="Where others reach its agent. Default: loopback."
        ),
    ] = None,
    directory: Annotated[Path, typer.Option("--dir", metavar="DIR", help="Where the files go.")] = Path(),
    dry_run: DryRunOption = False,
    json: JsonOption = False,
) -> None:
    """Write matching configs and a secret for a set of sites. Each is linked to all."""
    group = _parse(sites, hosts or [])
    files = {directory / f"{site.name}.toml": _config(site, group) for site in group}
    files[directory / "rreplay.secret"] = secrets.token_hex(32) + "\n"
    if taken := next(filter(os.path.lexists, files), None):
        raise UserError(f"{taken} exists, and init overwrites nothing; choose another folder with --dir")
    if not dry_run:
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with open(
                path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.write(text)
    if json:
        print_json({"files": list(map(str, files)), "written": not dry_run})
        return
    say(f"{'Would write' if dry_run else 'Wrote'} {', '.join(map(str, files))}.")
    say("Give each site its own config and the secret, side by side, and start its agent:")
    for path in list(files)[:-1]:
        say(f"  rreplay run --config {shlex.quote(str(path))}")


def _parse(arguments: list[str], hosts: list[str]) -> list[_Site]:

    given = {name: host for name, _, host in (pair.partition("=") for pair in hosts)}
    sites: list[_Site] = []
    for name, _, url in (argument.partition("=") for argument in arguments):
        parse(name, values.site_name, "each site")
        if name.lower() in (site.name.lower() for site in sites):
            raise UserError(f"site {name} is named twice; give each site a name of its own")
        parse(url := url or "redis://127.0.0.1:6379", values.redis_url, f"the Redis URL of {name}")
        host = parse(given.get(name, _LOOPBACK[0]), values.address(7400), f"--host of {name}")[0]
        neighbours = [site for site in sites if site.host == host]
        port = values.address(7400 + len(neighbours))(given.pop(name, _LOOPBACK[0]))[1]
        for other in neighbours:
            if values.redis_url(other.redis).addresses == values.redis_url(url).addresses:
                raise UserError(
                    f"{other.name} and {name} would share one Redis; give {name}=REDIS_URL, or --host"
                )
            if other.port == port:
                raise UserError(f"{other.name} and {name} would share one port; give each its own in --host")
        sites.append(_Site(name, url, host, port, 9400 + len(neighbours)))
    if given:
        raise UserError(
            f"--host names {next(iter(given))!r}, which is not among the sites; write --host SITE=HOST"
        )
    if len(sites) < 2:
        raise UserError("replication takes two sites or more; name them all")
    if len({site.host in _LOOPBACK for site in sites}) > 1:
        raise UserError("sites on other hosts cannot reach one on loopback; give every site a --host")
    return sites


def _quoted(text: str) -> str:
    return json_text.dumps(text, ensure_ascii=False)


def _config(site: _Site, group: list[_Site]) -> str:
    everywhere = "[::]" if ":" in site.host else "0.0.0.0"
    settings = {
        "site": site.name,
        "redis": site.redis,
        "listen": site.address if site.host in _LOOPBACK else f"{everywhere}:{site.port}",
        "http": f"127.0.0.1:{site.http_port}",
        "data_dir": f"{site.name}.data",
        "secret_file": "rreplay.secret",
    }
    lines = [
        "# Relative paths start at this file's folder.",
        *(f"{k} = {_quoted(v)}" for k, v in settings.items()),
    ]
    for peer in group:
        if peer != site:
            lines += ["", f"[peers.{_quoted(peer.name)}]", f"addresses = [{_quoted(peer.address)}]"]
    return "\n".join(lines) + "\n"
