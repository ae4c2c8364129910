"""The command line. Each command's file imports what is heavy only when it runs, so that all start fast."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from rreplay.cli.acl import acl
from rreplay.cli.backlog import backlog
from rreplay.cli.conflicts import conflicts
from rreplay.cli.demo import demo
from rreplay.cli.doctor import doctor
from rreplay.cli.explain import explain
from rreplay.cli.init import init
from rreplay.cli.output import note
from rreplay.cli.pause import pause
from rreplay.cli.resume import resume
from rreplay.cli.run import run
from rreplay.cli.status import status
from rreplay.cli.wait import wait
from rreplay.errors import find_user_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
conflicts_app = typer.Typer(callback=conflicts, invoke_without_command=True)
app.add_typer(backlog, name="backlog")
app.add_typer(conflicts_app, name="conflicts")
for command in (demo, init, acl, doctor, run, status, explain, wait, pause, resume):
    app.command()(command)
for name in (
    "verify",
    "repair",
    "sync",
    "restore",
    "handover",
    "promote",
    "forget",
    "reconcile",
):  # TEMPORARY
    if Path(__file__).with_name(f"{name}.py").exists():
        command = getattr(importlib.import_module(f"rreplay.cli.{name}"), name)
        (conflicts_app if name == "restore" else app).command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("rreplay", version("rreplay"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Active-active replication for stock Redis and Valkey."""


def main() -> None:
    try:
        app(prog_name="rreplay")
    except OSError as error:
        if error.filename is None:
            raise
        note(
            f"rreplay: cannot use {error.filename}: {error.strerror}; check the path, its owner and the disk"
        )
        sys.exit(1)
    except Exception as error:
        if not (user_error := find_user_error(error)):
            raise
        note(f"rreplay: {user_error}")
        sys.exit(1)
