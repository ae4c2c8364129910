"""The command line."""

import logging
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def run(config: Annotated[Path, typer.Option()]) -> None:
    """Run the agent in the foreground."""
    import uvloop

    from rreplay.agent.supervisor import Agent
    from rreplay.config import load_config

    async def serve() -> None:
        await Agent(load_config(config)).run()

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(serve())


@app.command()
def demo(keep: bool = False) -> None:
    """Show three sites converging on loopback."""
    from rreplay.lab.demo import run_demo

    run_demo(keep)


def main() -> None:
    app()
