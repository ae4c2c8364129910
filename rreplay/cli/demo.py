from typing import Annotated

import typer


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Stay up for your own redis-cli.")] = False,
) -> None:
    """Show three sites converging, on throwaway Redis servers."""
    from rreplay.lab.demo import run_demo

    run_demo(keep)
