"""What the tests of data types share."""

import base64
import contextlib
import json
import shlex

import pytest

from rreplay.lab import wait_until

PATIENCE = 30


def raw(site, db=0):
    """A client whose replies are the server's own."""
    client = site.client(db, single_connection_client=True)
    client.response_callbacks.clear()
    return client


def run(site, script, db=0):
    """Run commands that `;` separates, and return their replies once the agent has stamped them."""
    with raw(site, db) as client:
        replies = [client.execute_command(*shlex.split(line)) for line in script.split(";")]
        assert client.execute_command("WAIT", 1, PATIENCE * 1000) == 1
    return replies


@contextlib.contextmanager
def partition(group):
    """Cut every link once the sites agree, and heal them afterwards."""
    group.wait_equal(PATIENCE)
    for site in group:
        group.isolate(site)
    yield
    group.heal()


def settled(group, db=0):
    """The values on which the sites agree. The first round lets the mends for a conflict set out."""
    group.wait_equal(PATIENCE)
    return values(group.wait_equal(PATIENCE), db)


def values(contents, db=0):
    return {key.decode(): _text(entry.value) for (number, key), entry in contents.items() if number == db}


def _text(value):
    if isinstance(value, dict):
        return {_text(name): _text(item) for name, item in value.items()}
    if isinstance(value, list | set | tuple):
        return type(value)(map(_text, value))
    return value.decode("latin-1") if isinstance(value, bytes) else value


def conflicts(*sites):
    paths = [site.agent.data_dir / "conflicts.jsonl" for site in sites]
    lines = [line for path in paths if path.exists() for line in path.read_text().split("\n")[:-1]]
    return [record | {"key": base64.b64decode(record["key"]).decode()} for record in map(json.loads, lines)]


def now_ms(site):
    seconds, microseconds = site.redis.admin.time()
    return seconds * 1000 + microseconds // 1000


def wait_past(site, deadline_ms):
    wait_until(lambda: now_ms(site) > deadline_ms, PATIENCE, "the deadline to pass")


def knows(site, command):
    with raw(site) as client:
        return client.execute_command("COMMAND", "INFO", command) != [None]


def require(command, *sites):
    if not all(knows(site, command) for site in sites):
        pytest.skip(f"this server has no {command}")


def calls(site):
    """How often each command has run, in scripts too."""
    stats = site.redis.admin.info("commandstats")
    return {name.removeprefix("cmdstat_"): row["calls"] for name, row in stats.items()}
