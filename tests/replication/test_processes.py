"""An agent whose shards are spread over several processes."""

import os
import re
import signal
from itertools import product
from pathlib import Path

from cluster_kit import counting, full_syncs, holders
from sync_kit import fill, report, wait_live

from rreplay.lab import wait_until

SMALL_BACKLOG = ("--repl-backlog-size", "16kb")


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
        assert len(b.agent.status()["peers"]["a"]["agents"]) == 1
    counters.check()

    clients = [site.client() for site in group]
    for client, number in product(clients, range(50)):
        client.incr(number)
    a.agent.signal(signal.SIGKILL)
    wait_until(lambda: not a.agent.running and all(map(has_ended, children(a.agent).values())))
    a.configure(processes=2)
    a.agent.start()
    counters.check()
    assert clients[1].mget(range(50)) == [b"2"] * 50
    wait_until(lambda: os.listdir(a.agent.data_dir / "processes") == ["1"])
    a.agent.signal(signal.SIGTERM)
    wait_until(lambda: not a.agent.running)
    assert all(map(has_ended, children(a.agent).values()))
    assert a.agent.wait_exit() == 0
    assert "Traceback" not in a.agent.log()


def test_frames_that_only_a_child_has_outlive_its_removal(lab):
    cluster = lab.cluster(2, args=SMALL_BACKLOG)
    a, b = group = lab.sites("a", "b", redis={"a": cluster}, settings={"processes": 2})
    [address] = [shard["master"] for shard in a.agent.status()["shards"] if "." in shard["holder"]]
    tag = next(tag for tag in "abcdef" if address.endswith(f":{cluster.master_of(tag).port}"))
    a.agent.signal(signal.SIGSTOP)
    with cluster.master_of(tag).client(single_connection_client=True) as client:
        client.incr(tag)
        for _ in range(2):  # the second pushes the increment out of Redis's backlog
            client.set(f"{{{tag}}}filler", bytes(300_000))
            assert client.wait(1, 30_000) == 1
    a.agent.kill()
    assert {ring["process"] for ring in report(a, "backlog", "check")[1]["rings"]} >= {1}
    a.configure(processes=1)
    a.agent.start()
    group.wait_equal()
    assert b.client().get(tag) == b"1"
    assert not full_syncs(group)
    wait_until(lambda: not os.listdir(a.agent.data_dir / "processes"))


def test_conflicts_and_held_deletes_cover_the_shards_of_every_process(lab):
    cluster = lab.cluster(2, args=SMALL_BACKLOG)
    a, b = group = lab.sites("a", "b", redis={"a": cluster}, settings={"processes": 2})
    tags = {cluster.master_of(tag): tag for tag in "abcdef"}.values()
    a.agent.ask("pause", "b")
    for site, tag in product((b, a), tags):
        site.client().set(tag, site.name)
    a.agent.ask("resume", "b")
    for tag in tags:
        fill(b.client(), f"{{{tag}}}", 1500)
    group.wait_equal()
    wait_until(lambda: a.agent.metric("rreplay_conflicts_total") == 2)
    assert report(a, "conflicts")[1]["total"] == 2

    a.agent.stop()
    for tag in tags:
        a.client().delete(*(f"{{{tag}}}{n}" for n in range(1500)))
        a.client().set(tag, bytes(300_000))
    a.agent.start()
    wait_until(lambda: a.agent.metric("rreplay_deletes_held") == 3000)
    wait_live(a)
    assert report(a, "sync", "--confirm-deletes", "--yes") == (0, {"deleted": 3000})
    assert len(group.wait_equal()) == 2
    assert a.agent.metric("rreplay_full_syncs_total", cause="resume") == 2


def test_every_process_lets_go_at_a_handover_and_when_the_main_one_hangs(lab):
    a, _ = group = lab.sites("a", "b", redis={"a": lab.cluster(2)}, settings={"processes": 2})
    second = a.add_agent()
    a.agent.ask("handover")
    wait_until(lambda: set(holders(a).values()) == {second})
    # Its child would go on renewing a lease, and no write of that shard would leave the site.
    second.signal(signal.SIGSTOP)
    for number in range(20):
        a.client().incr(number)
    wait_until(lambda: a.agent.metric("rreplay_lease_held") == 2)
    second.signal(signal.SIGCONT)
    assert [entry.value for entry in group.wait_equal().values()] == [b"1"] * 20
