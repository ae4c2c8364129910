"""The command line. Each command's file imports what is heavy only when it runs, so that all start fast."""

import importlib
import sys
from pathlib import Path

import typer

from rreplay.cli.demo import demo
from rreplay.cli.output import note
from rreplay.cli.run import run
from rreplay.cli.status import status
from rreplay.errors import find_user_error

app = typer.Typer(
    help="Active-active replication for stock Redis and Valkey.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
conflicts_app = typer.Typer()
app.add_typer(conflicts_app, name="conflicts")
for command in (run, status, demo):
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


def main() -> None:
    try:
        app(prog_name="rreplay")
    except Exception as error:
        if not (user_error := find_user_error(error)):
            raise
        note(f"rreplay: {user_error}")
        sys.exit(1)
