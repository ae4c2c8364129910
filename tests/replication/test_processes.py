"""An agent whose shards are spread over several processes."""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

from cluster_kit import counting, holders

from rreplay.lab import wait_until


def children(agent):
    """The newest pid of each."""
    return {name: int(pid) for name, pid in re.findall(r"started process (\S+) with pid (\d+)", agent.log())}


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_counters_stay_exact_through_killed_processes_and_a_change_of_their_number(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(3)}, settings={"processes": 3})
    assert (len(children(a.agent)), children(b.agent)) == (2, {})
    with counting(group) as counters:
        applied = wait_until(lambda: a.agent.status()["counts"].get("commands_applied"))
        name, pid = children(a.agent).popitem()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: children(a.agent)[name] != pid)
        assert a.agent.metric("rreplay_commands_applied_total") >= applied
        a.agent.wait_ready()
        counters.wait_for_more()
        assert a.agent.metric("rreplay_process_restarts_total") == 1
        assert a.agent.metric("rreplay_lease_held") == 3
        assert len({shard["holder"] for shard in a.agent.status()["shards"]}) == 3
        assert len(next(iter(b.agent.status()["peers"].values()))["agents"]) == 1

        a.agent.signal(signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, children(a.agent).values())))
        a.configure(processes=2)
        a.agent.start()
        counters.wait_for_more()
    counters.check()
    wait_until(lambda: os.listdir(a.agent.data_dir / "processes") == ["1"])
    a.agent.signal(signal.SIGTERM)
    wait_until(lambda: not a.agent.running)
    assert all(map(has_ended, children(a.agent).values()))
    assert a.agent.wait_exit() == 0
    assert "Traceback" not in a.agent.log()


def test_commands_cover_the_shards_of_every_process(lab):
    a, b = group = lab.sites("a", "b", redis={"a": lab.cluster(3)}, settings={"processes": 3})
    keys = {a.redis.master_of(key): key for key in map(str, range(20))}.values()
    assert a.agent.cli("pause", "b").returncode == 0
    for site in (b, a):
        for key in keys:
            site.client().set(key, site.name)
    assert a.agent.cli("resume", "b").returncode == 0
    group.wait_equal()
    wait_until(lambda: a.agent.metric("rreplay_conflicts_total") == 3)
    assert json.loads(a.agent.cli("conflicts", "--json").stdout)["total"] == 3
    assert a.agent.cli("verify").returncode == 0

    with counting(group) as counters:
        second = a.add_agent()
        assert json.loads(a.agent.cli("handover", "--json").stdout)["shards"]
        wait_until(lambda: Counter(holders(a).values()) == {second: 3})
        # Its children would go on renewing their leases, and no write of theirs would leave the site.
        second.signal(signal.SIGSTOP)
        wait_until(lambda: a.agent.metric("rreplay_lease_held") == 3)
        second.signal(signal.SIGCONT)
    counters.check()
