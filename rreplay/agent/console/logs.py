"""One line on standard error for each event, as text or JSON."""

import json
import logging

from rreplay.agent.console.text import human_time, printable
from rreplay.config import Config


class _Lines(logging.Formatter):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._site, self._as_json = config.site, config.log_format == "json"

    def format(self, record: logging.LogRecord) -> str:
        time, message = human_time(int(record.created * 1e6)), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {"time": time, "level": record.levelname.lower(), "site": self._site, "message": message}
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        lines = [f"{time} {record.levelname} {message}", *(trace.split("\n") if trace else ())]
        return "\n    ".join(map(printable, lines))


def configure_logging(config: Config) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(config))
    logging.basicConfig(level=config.log_level.upper(), handlers=[handler], force=True)
