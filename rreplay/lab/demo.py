"""Three sites on this machine take writes, lose their links, conflict and agree again."""

import contextlib
import signal
from typing import Any

from rreplay.errors import UserError
from rreplay.lab.lab import Lab
from rreplay.lab.sites import Group
from rreplay.lab.waiting import wait_until

_VIEWS: dict[str, Any] = {
    "greeting": lambda client: client.get("greeting"),
    "visits": lambda client: client.get("visits"),
    "user:1": lambda client: " ".join(f"{k}={v}" for k, v in sorted(client.hgetall("user:1").items())),
    "tags": lambda client: " ".join(sorted(client.smembers("tags"))),
    "coupon": lambda client: client.get("coupon"),
}


def run_demo(keep: bool) -> None:
    """With `keep`, the sites stay up until Ctrl-C."""
    _say("Starting three Redis servers, each with an agent, on free loopback ports.")
    with Lab() as lab:
        try:
            group = lab.sites("eu", "us", "asia")
            _tell_story(group)
        except (AssertionError, TimeoutError, ChildProcessError) as error:
            raise UserError(f"the demo failed: {error}") from None
        if keep:
            _stay_up(group)
    _say("\nStopped the servers and agents, and removed their files.")


def _tell_story(group: Group) -> None:
    clients = {site.name: site.client(decode_responses=True) for site in group}
    eu, us, asia = clients.values()

    def run(site: str, command: str) -> None:
        _say(f"  {site + '>':6}{command}")
        clients[site].execute_command(*command.split())

    _say("\n1. Every site takes writes.")
    run("eu", "SET greeting hello")
    run("us", "HSET user:1 name Ada")
    run("asia", "SET coupon SAVE10")
    for site in clients:
        run(site, "INCR visits")
    group.wait_equal()
    _show(clients)

    _say("\n2. The links to eu are cut. Both sides keep writing, to the same keys.")
    group.isolate("eu")
    run("eu", "SET greeting bonjour")
    run("eu", "INCRBY visits 10")
    run("eu", "HSET user:1 city Paris")
    run("eu", "SADD tags red")
    run("eu", "SET coupon SAVE20")
    # A write is stamped when its agent sees it, and the agent acknowledges it after that.
    wait_until(lambda: eu.execute_command("WAIT", 1, 1000), what="the agent of eu to see its writes")
    run("us", "SET greeting howdy")
    run("us", "INCRBY visits 100")
    run("us", "HSET user:1 plan pro")
    run("asia", "SADD tags blue")
    run("asia", "DEL coupon")
    group.wait_equal(sites=["us", "asia"])
    _show(clients)

    _say("\n3. The links are back.")
    group.heal()
    group.wait_equal()
    _show(clients)
    expected = ["howdy", "113", "city=Paris name=Ada plan=pro", "blue red", None]
    if any([view(client) for view in _VIEWS.values()] != expected for client in (eu, us, asia)):
        raise AssertionError(f"the sites agree, but not on {expected}")
    _say("\nAll three sites agree: the later SET and DEL won, the increments add up, and every field and")
    _say("member survived.")


def _show(clients: dict[str, Any]) -> None:
    rows = [["", *clients]]
    rows += [[key, *(view(client) or "-" for client in clients.values())] for key, view in _VIEWS.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _say("")
    for row in rows:
        _say("  " + "   ".join(map(str.ljust, row, widths)).rstrip())


def _stay_up(group: Group) -> None:
    _say("\nThe sites stay up until Ctrl-C. In another terminal, try:")
    for site in group:
        _say(f"  redis-cli -p {site.masters()[0].port}    # {site.name}")
    _say(f"  rreplay status --config {group['eu'].agent.config_path}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            signal.pause()


def _say(line: str) -> None:
    print(line, flush=True)
