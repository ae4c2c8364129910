"""Wait for a condition, never for a fixed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    predicate: Callable[[], T | None],
    timeout: float = 30,
    what: str = "",
    ignore: tuple[type[Exception], ...] = (),
) -> T:
    """Return the predicate's first true result. An error listed in `ignore` counts as "not yet"."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        ignored = None
        try:
            if result := predicate():
                return result
        except ignore as error:
            ignored = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.3g} s for {what or predicate}") from ignored
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
