"""The ports, directories and processes of one lab, all given back when it closes."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rreplay.errors import UserError
from rreplay.lab.waiting import wait_until

LOOPBACK = "127.0.0.1"
# Below the ephemeral range, so that no outgoing connection takes the port of a server that is restarting.
_PORTS = range(17000, 32000)


class Host:
    def __init__(self, directory: Path | None) -> None:
        self.directory = (directory or Path(tempfile.mkdtemp(prefix="rreplay-"))).absolute()
        self.cleanup = contextlib.ExitStack()
        self._numbers = itertools.count(1)
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
        if directory is None:
            reaper.append(str(self.directory))
        self._reaper = self.cleanup.enter_context(
            subprocess.Popen(reaper, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        )

    def port(self) -> int:
        """A free TCP port. Holding the UDP port of the same number keeps other labs off it."""
        for port in random.SystemRandom().sample(_PORTS, 200):
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt, socket.socket() as probe:
                attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, port))
                probe.bind((LOOPBACK, port))
                self.cleanup.push(attempt.pop_all())
                return port
        raise UserError(f"no free port from {_PORTS.start} to {_PORTS.stop}; check `ulimit -n` and listeners")

    def folder(self, kind: str) -> Path:
        while (folder := self.directory / f"{kind}{next(self._numbers)}").exists():
            pass
        folder.mkdir(parents=True)
        return folder

    def tell_reaper(self, group: int) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % group)


class Process:
    """A program that can be started again. Signals other than a stop reach its children too."""

    def __init__(self, host: Host, kind: str) -> None:
        self.directory = host.folder(kind)
        self.log_path = self.directory / "log"
        self.log_path.touch()
        self._host = host
        self._child: subprocess.Popen[bytes] | None = None
        self._owns_group = False
        host.cleanup.callback(self.kill)

    @property
    def pid(self) -> int:
        assert self._child, "not started"
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def spawn(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        assert not self.running, "already running"
        self.kill()
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
            )
        self._owns_group = True
        self._host.tell_reaper(self.pid)

    def kill(self) -> None:
        if self._child and self._owns_group:
            self._owns_group = False
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS: a group of zombies
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()
            self._host.tell_reaper(-self.pid)

    def stop(self, timeout: float = 20) -> int:
        """Send SIGTERM and return the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait_exit(timeout)

    def wait_exit(self, timeout: float = 20) -> int:
        assert self._child, "not started"
        code = self._child.wait(timeout)
        self.kill()
        return code

    def signal(self, number: int) -> None:
        assert self._child, "not started"
        self._child.send_signal(number)

    def freeze(self) -> None:
        os.killpg(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.killpg(self.pid, signal.SIGCONT)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def log_tail(self, lines: int = 40) -> str:
        return "\n".join([f"--- {self} ---", *self.log().splitlines()[-lines:]])

    def wait_for(self, predicate: Callable[[], object], timeout: float, what: str) -> None:
        """Wait for something that this process should do, and fail at once if it exits."""
        try:
            wait_until(lambda: not self.running or predicate(), timeout, f"{self} {what}")
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.log_tail()}") from None
        if not self.running:
            raise ChildProcessError(f"{self} is not running\n{self.log_tail()}")

    def peak_memory(self) -> int:
        """The highest resident size so far of the largest process in the group, in bytes. Linux only."""
        return max(
            int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
            for folder in self._family()
        )

    def total_memory(self) -> int:
        """The resident size of the whole group, in bytes. Linux only."""
        pages = sum(int((folder / "statm").read_text().split()[1]) for folder in self._family())
        return pages * os.sysconf("SC_PAGE_SIZE")

    def cpu_seconds(self) -> float:
        """User and system time of the whole group. Linux only."""
        stats = [(folder / "stat").read_text().rpartition(")")[2].split() for folder in self._family()]
        return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    def _family(self) -> list[Path]:
        family = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.pid and state != "Z":
                    family.append(folder)
        return family
