"""One agent process, started and asked as an operator would."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from rreplay.agent.console.client import ask_one
from rreplay.config.model import Location
from rreplay.lab.host import LOOPBACK, Host, Process

# Python imports sitecustomize at start-up, so this reaches every process of the agent.
_SHIFTED_CLOCK = """\
import time

real_time_ns = time.time_ns
time.time_ns = lambda: real_time_ns() + {offset_ns}
time.time = lambda: time.time_ns() / 1e9
"""


class Agent(Process):
    """`env` and `clock_offset` (seconds, negative for a slow clock) count from the next start."""

    def __init__(self, host: Host, site: str) -> None:
        super().__init__(host, "agent")
        self.site = site
        self.port = host.port()
        self.http_port = host.port()
        self.config_path = self.directory / "rreplay.toml"
        self.data_dir = self.directory / "data"
        self.env: dict[str, str] = {}
        self.clock_offset = 0.0

    def __str__(self) -> str:
        return f"{self.directory.name} of site {self.site}"

    def write_config(self, settings: Mapping[str, Any]) -> None:
        own = {
            "site": self.site,
            "listen": f"{LOOPBACK}:{self.port}",
            "advertise": f"{LOOPBACK}:{self.port}",
            "http": f"{LOOPBACK}:{self.http_port}",
            "data_dir": self.data_dir,
        }
        self.config_path.touch(mode=0o600)
        lines = [
            f"{name} = {_toml(value)}\n" for name, value in {**own, **settings}.items() if value is not None
        ]
        self.config_path.write_text("".join(lines), encoding="utf-8")

    def start(self, wait: bool = True, env: Mapping[str, str] | None = None) -> None:
        self.spawn(self._command("run"), self._environment() | dict(env or {}))
        if wait:
            self.wait_ready()

    def restart(self, wait: bool = True) -> None:
        self.stop()
        self.start(wait)

    def reload(self) -> None:
        self.signal(signal.SIGHUP)

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of one of the agent's HTTP pages."""
        with contextlib.closing(
            http.client.HTTPConnection(LOOPBACK, self.http_port, timeout=10)
        ) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ready(self) -> bool:
        try:
            return self.get("/readyz")[0] == 200
        except (OSError, http.client.HTTPException):
            return False

    def wait_ready(self, timeout: float = 60) -> None:
        self.wait_for(self.ready, timeout, "to be ready")

    def metrics(self) -> list[Any]:
        """Every sample, each with `name`, `labels` and `value`."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the samples with that name and those labels. A name that the agent lacks is an error."""
        page = self.get("/metrics")[1]
        samples = [s for f in text_string_to_metric_families(page) for s in f.samples if s.name == name]
        if not samples and f"# TYPE {name} " not in page:
            raise KeyError(f"{self} has no metric {name}")
        return float(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))

    def cli(self, *args: object, input: str = "", timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Run `rreplay ARGS --config FILE`, whatever its exit code."""
        command, env = self._command(*args), self._environment()
        return subprocess.run(command, input=input, capture_output=True, text=True, env=env, timeout=timeout)

    def ask(self, command: str, request: Any = None) -> Any:
        """What the command line would get, without the time that it takes to start."""
        return ask_one(Location(self.config_path, self.site, self.data_dir), command, request)

    def status(self) -> Any:
        return self.ask("status")

    def _command(self, *args: object) -> list[str]:
        return [sys.executable, "-m", "rreplay", *map(str, args), "--config", str(self.config_path)]

    def _environment(self) -> dict[str, str]:
        # The user's own settings could point a lab agent at a Redis that matters.
        env = {
            name: value for name, value in os.environ.items() if not name.startswith("RREPLAY_")
        } | self.env
        if self.clock_offset:
            shim = _SHIFTED_CLOCK.format(offset_ns=round(self.clock_offset * 1e9))
            (self.directory / "sitecustomize.py").write_text(shim)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.directory), env.get("PYTHONPATH")]))
            env["PYTHONDONTWRITEBYTECODE"] = "1"  # a cached shim could outlive a change of offset
        return env


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml(name)} = {_toml(item)}" for name, item in value.items() if item is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
