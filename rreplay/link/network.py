"""Listening, dialling and admission: keeps one link to each agent that can be reached directly."""

import asyncio
import logging
import os
import socket
import ssl
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from rreplay.config import Config
from rreplay.core.sites.topology import NodeId, node_id
from rreplay.errors import UserError
from rreplay.link.connection import Link, Peer
from rreplay.link.identity import certified_names, load_identity
from rreplay.link.messages import NEWEST_VERSION, OLDEST_VERSION, Hello

Address = tuple[str, int]
Refusal = tuple[str, str]  # a reason to count, and a sentence

MAX_UNAUTHENTICATED = 64
HANDSHAKE_TIMEOUT_S = 5.0
MAX_RETRY_S = 1.0
_FIRST_RETRY_S = 0.05
_SELF_RETRY_S = 5.0
_LOG_REJECTIONS_EVERY_S = 60.0
_HARMLESS = ("self", "duplicate")
_TLS_ADVICE = "check that both sites have the same secret or CA, and that the address is an agent's"

log = logging.getLogger(__name__)


class Network:
    def __init__(
        self,
        config: Config,
        agent: str,
        instance: str,
        veto: Callable[[str, str], Refusal | None],
        on_up: Callable[[Link], None],
        on_down: Callable[[Link], None],
    ) -> None:
        """`veto(site, instance)` says why an agent may not link."""
        self.links: dict[NodeId, Link] = {}
        self.peers: defaultdict[str, Peer] = defaultdict(Peer)
        self.rejected: Counter[str] = Counter()
        self.address: Address | None = None  # once listening
        self._config = config
        self._identity = load_identity(config)
        self._agent, self._instance = agent, instance
        self._veto, self._on_up, self._on_down = veto, on_up, on_down
        self._siblings: set[Address] = set()
        self._addresses_changed = asyncio.Event()
        self._handshakes: dict[asyncio.Task[None], None] = {}  # oldest first
        self._logged_at: dict[str, float] = {}
        self._apply_caps()

    def set_siblings(self, addresses: Iterable[Address]) -> None:
        self._siblings = set(addresses)
        self._addresses_changed.set()

    def reload(self, config: Config) -> None:
        self._identity = load_identity(config)
        old, self._config = self._config, config
        self._apply_caps()
        self._addresses_changed.set()
        # A link that a withdrawn secret let in must prove itself again.
        distrusted = config.tls != old.tls or not set(old.secrets) <= set(config.secrets)
        for link in list(self.links.values()):
            if distrusted or (link.site in old.peers and link.site not in config.peers):
                link.close("the configuration changed")

    def enforce_vetoes(self) -> None:
        for link in list(self.links.values()):
            if refusal := self._veto(link.site, link.instance):
                link.refuse(*refusal)

    def listen(self) -> socket.socket:
        host, port = self._config.listen
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            raise UserError(
                f"cannot listen on {host}:{port}: {_describe(error)}; "
                "stop what uses that port, or set listen to a free port on this host"
            ) from error
        listener.setblocking(False)
        self.address = listener.getsockname()[:2]
        return listener

    async def run(self, listener: socket.socket | None) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_dialling(tasks))
                if listener:
                    await self._accept(listener, tasks)
        finally:
            for link in list(self.links.values()):
                link.close("this agent stopped")

    def greeted(self, link: Link, hello: Hello) -> None:
        if refusal := self._refusal(link, hello):
            link.refuse(*refusal)
            return
        if rival := self.links.get(link.node):
            rival.refuse("duplicate", "another link joins the same two agents")
        self.links[link.node] = link
        link.admit(min(NEWEST_VERSION, hello.newest_version), self.peers[link.site])
        link.peer.connects += 1
        link.peer.last_error = None
        log.info("linked to agent %s of site %s", link.agent, link.site)
        self._on_up(link)

    def closed(self, link: Link) -> None:
        assert link.error is not None
        if link.rejection and link.rejection not in _HARMLESS:
            self._reject(link.rejection, link.error)
        if self.links.get(link.node) is link:
            del self.links[link.node]
            link.peer.last_error = link.error
            log.info("lost the link to agent %s of site %s: %s", link.agent, link.site, link.error)
            self._on_down(link)

    def _refusal(self, link: Link, hello: Hello) -> Refusal | None:
        site = self._config.site
        if hello.newest_version < OLDEST_VERSION or hello.oldest_version > NEWEST_VERSION:
            return "version", (
                f"site {hello.site} speaks link versions {hello.oldest_version} to {hello.newest_version} "
                f"and site {site} speaks {OLDEST_VERSION} to {NEWEST_VERSION}; upgrade the older agent"
            )
        if self._identity.checks_names:
            names = certified_names(link.transport.get_extra_info("peercert"))
            if hello.site.lower() not in names:
                return "site_name", (
                    f"the certificate of site {hello.site} does not name it; "
                    "issue one with the site as its common name or a DNS name"
                )
        if link.expected_site not in (None, hello.site):
            return "wrong_site", (
                f"an address that site {site} has for site {link.expected_site} leads to site {hello.site}; "
                "correct the address or the peer's name"
            )
        if hello.instance == self._instance:
            return "self", "an agent dialled itself"
        if link.node == node_id(site, self._agent):
            return (
                "same_name",
                f"two agents are both {self._agent} of site {site}; give each site its own name",
            )
        rival = self.links.get(link.node)
        if rival and rival.instance == link.instance and _rank(rival) <= _rank(link):
            return "duplicate", "another link joins the same two agents"
        return self._veto(hello.site, hello.instance)

    def _new_link(self, expected_site: str | None) -> Link:
        dialled_at = time.time_ns() if expected_site else 0
        hello = Hello(
            OLDEST_VERSION, NEWEST_VERSION, self._config.site, self._agent, self._instance, dialled_at
        )
        return Link(self, hello, expected_site)

    async def _accept(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                sock, _ = await loop.sock_accept(listener)
            except OSError as error:
                self._reject("accept_failed", _describe(error))
                await asyncio.sleep(_FIRST_RETRY_S)
                continue
            if len(self._handshakes) >= MAX_UNAUTHENTICATED:
                # The oldest goes, so that idle connections cannot lock a real peer out.
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
                self._reject(
                    "too_many", f"more than {MAX_UNAUTHENTICATED} connections have not authenticated"
                )
            task = tasks.create_task(self._answer(sock))
            self._handshakes[task] = None
            task.add_done_callback(lambda task: self._handshakes.pop(task, None))
            await asyncio.sleep(0)

    async def _answer(self, sock: socket.socket) -> None:
        link = self._new_link(None)
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                await loop.connect_accepted_socket(lambda: link, sock, ssl=self._identity.server)
                await link.settled.wait()
        except TimeoutError:
            self._reject("timeout", f"no handshake within {HANDSHAKE_TIMEOUT_S:g} s")
        except OSError as error:
            self._reject("tls", f"no TLS handshake ({_describe(error)}); {_TLS_ADVICE}")
        finally:
            link.close_unless_admitted()

    async def _keep_dialling(self, tasks: asyncio.TaskGroup) -> None:
        diallers: dict[tuple[str, Address], asyncio.Task[None]] = {}
        while True:
            self._addresses_changed.clear()
            wanted = {
                (site, address) for site, peer in self._config.peers.items() for address in peer.addresses
            }
            wanted |= {(self._config.site, address) for address in self._siblings - {self.address}}
            for target in diallers.keys() - wanted:
                diallers.pop(target).cancel()
            for target in wanted - diallers.keys():
                diallers[target] = tasks.create_task(self._dial_for_ever(*target))
            await self._addresses_changed.wait()

    async def _dial_for_ever(self, site: str, address: Address) -> None:
        delay = 0.0
        reported = None
        while True:
            started = time.monotonic()
            link = self._new_link(site)
            error = await self._dial(link, address)
            if link.rejection == "self":
                await asyncio.sleep(_SELF_RETRY_S)  # a load balancer may pick a sibling next time
            elif link.node in self.links and link.site == site:
                while current := self.links.get(link.node):
                    await current.closed.wait()
                reported = None
                if time.monotonic() - started > MAX_RETRY_S:
                    delay = 0.0
            else:
                self.peers[site].last_error = f"{address[0]}:{address[1]}: {error}"
                if error != reported:
                    log.warning("cannot link to site %s at %s", site, self.peers[site].last_error)
                reported = error
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, _FIRST_RETRY_S), MAX_RETRY_S)

    async def _dial(self, link: Link, address: Address) -> str | None:
        """Returns why it failed."""
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: link, *address, ssl=self._identity.client)
                await link.settled.wait()
        except TimeoutError:
            return f"no answer within {HANDSHAKE_TIMEOUT_S:g} s"
        except ssl.SSLError as error:
            self.rejected["tls"] += 1
            return f"no TLS handshake ({_describe(error)}); {_TLS_ADVICE}"
        except (OSError, UnicodeError) as error:
            return _describe(error)
        finally:
            link.close_unless_admitted()
        return link.error

    def _reject(self, reason: str, detail: str) -> None:
        self.rejected[reason] += 1
        now = time.monotonic()
        if reason not in self._logged_at or now - self._logged_at[reason] > _LOG_REJECTIONS_EVERY_S:
            self._logged_at[reason] = now
            log.warning("closed a connection: %s", detail)

    def _apply_caps(self) -> None:
        for site in self.peers.keys() | self._config.peers.keys():
            peer = self._config.peers.get(site)
            self.peers[site].bandwidth = peer.bandwidth if peer else None


def _rank(link: Link) -> tuple[int, str]:
    """The same at both ends, so that both keep the same one of two links."""
    return link.dialled_at, link.greeting.instance if link.expected_site else link.instance


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return getattr(error, "verify_message", None) or str(error.reason).lower().replace("_", " ")
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was closed"
