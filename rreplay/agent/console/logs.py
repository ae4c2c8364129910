"""One line on standard error for each event, as text or JSON."""

import json
import logging
import time
from collections import Counter

from rreplay.agent.console.text import human_time, printable
from rreplay.config import Config

_MOST_REPEATS = 3
_REPEATS_S = 60.0


class _Repeats(logging.Filter):
    """What is retried fails again and again, and on a full disk the log may have no room either."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[str] = Counter()
        self._until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.exc_info:
            return True
        if (now := time.monotonic()) > self._until:
            self._seen, self._until = Counter(), now + _REPEATS_S
        self._seen[message := record.getMessage()] += 1
        if self._seen[message] == _MOST_REPEATS:
            record.msg, record.args = f"{message} (repeats are left out for up to a minute)", ()
        return self._seen[message] <= _MOST_REPEATS


class _Lines(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._site, self._as_json = config.site, config.log_format == "json"

    def format(self, record: logging.LogRecord) -> str:
        when, message = human_time(int(record.created * 1e6)), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {"time": when, "level": record.levelname.lower(), "site": self._site, "message": message}
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        lines = [f"{when} {record.levelname} {message}", *(trace.split("\n") if trace else ())]
        return "\n    ".join(map(printable, lines))


def configure_logging(config: Config) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(config))
    handler.addFilter(_Repeats())
    logging.basicConfig(level=config.log_level.upper(), handlers=[handler], force=True)
