"""The command line. Each command's file imports what is heavy only when it runs, so that all start fast."""

import io
import sys
from typing import Annotated

import typer

from rreplay.cli.acl import acl
from rreplay.cli.backlog import backlog
from rreplay.cli.conflicts import conflicts
from rreplay.cli.demo import demo
from rreplay.cli.doctor import doctor
from rreplay.cli.explain import explain
from rreplay.cli.forget import forget
from rreplay.cli.handover import handover
from rreplay.cli.init import init
from rreplay.cli.output import note
from rreplay.cli.pause import pause
from rreplay.cli.promote import promote
from rreplay.cli.reconcile import reconcile
from rreplay.cli.repair import repair
from rreplay.cli.restore import restore
from rreplay.cli.resume import resume
from rreplay.cli.run import run
from rreplay.cli.status import status
from rreplay.cli.sync import sync
from rreplay.cli.verify import verify
from rreplay.cli.wait import wait
from rreplay.errors import find_user_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
_SETTING_UP = (demo, init, acl, doctor, run)
_LOOKING = (status, explain, verify)
_ACTING = (wait, pause, resume, handover, promote, forget, reconcile, sync, repair)
for command in (*_SETTING_UP, *_LOOKING, *_ACTING):
    app.command()(command)

conflicts_app = typer.Typer(callback=conflicts, invoke_without_command=True)
conflicts_app.command()(restore)
app.add_typer(conflicts_app, name="conflicts")
app.add_typer(backlog, name="backlog")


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a key may lie outside the locale's encoding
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
