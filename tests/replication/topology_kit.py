"""What the tests of topologies, routes and quorums share."""

import json
import os

from rreplay.lab import wait_until

PATIENCE = 30
PATIENCE_MS = PATIENCE * 1000
FULL_SIZE = bool(os.environ.get("RREPLAY_TEST_FULL_SIZE"))


def ask(site, command, request=None):
    return site.agent.ask(command, request)


def command(site, *args):
    result = site.agent.cli(*args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def problems(site):
    return "\n".join(ask(site, "status")["problems"])


def wait_problem(site, text):
    wait_until(lambda: text in problems(site), PATIENCE, f"{site} to report {text!r}")
    wait_until(lambda: text in site.agent.log(), PATIENCE, f"{site} to log {text!r}")


def wait_value(sites, key, value, db=0):
    for site in sites:
        client = site.client(db)
        wait_until(lambda c=client: c.get(key) == value, PATIENCE, f"{key} to be {value} at {site}")


def unstable_frames(site):
    return sum(shard["window"]["frames"] for shard in ask(site, "status")["shards"])


def wait_stable(*sites):
    for site in sites:
        wait_until(lambda s=site: not unstable_frames(s), PATIENCE, f"the window of {site} to empty")


def pass_writes(writer, *readers):
    """Wait until the readers have applied all that the writer wrote so far."""
    wait_value(readers, f"mark:{writer}", b"%d" % writer.client().incr(f"mark:{writer}"))


def stamped(site, *write):
    """Run a write, and return once it is in the agent's ring."""
    client = site.client(single_connection_client=True)
    client.execute_command(*write)
    assert client.wait(1, PATIENCE_MS) == 1


def reconfigure(sites, **settings):
    for site in sites:
        site.configure(**settings)
        site.agent.reload()


def one_way(*receivers):
    return {"peers": {name: {"direction": "send"} for name in receivers}}


def refuse_writes(site, allowed):
    """Have the site's Redis let the agent write only to its own keys and those that match."""
    for server in site.masters():
        server.admin.execute_command(
            "ACL", "SETUSER", "default", "resetkeys", "%R~*", "~__rreplay*", f"~{allowed}"
        )
