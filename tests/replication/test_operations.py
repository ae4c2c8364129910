import json
import os
import re
import secrets
import select
import shlex
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rreplay.agent.service.budget import directory_size
from rreplay.core.frames import site_uuid
from rreplay.lab.host import Process
from rreplay.lab.waiting import wait_until

ROOT = Path(__file__).parents[2]
HOSTILE = b'a\n\x1b[2J\xff\x00 "b'
HOSTILE_TEXT = r'"a\n\x1b[2J\xff\x00 \"b"'


def output(site, *arguments):
    result = site.agent.cli(*arguments)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"[ -~\n]*", result.stdout)
    return result.stdout


def report(site, *arguments):
    return json.loads(output(site, *arguments, "--json"))


def failure(result):
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def reload(agent):
    before = agent.log().count("reloaded")
    agent.reload()
    wait_until(lambda: agent.log().count("reloaded") > before, what="the reload")


def test_status_wait_explain_and_conflicts_follow_a_partition(lab):
    a, b = group = lab.sites("a", "b")
    a.client().set("first", 1)
    output(a, "wait", "--to", "b")
    assert b.client().get("first") == b"1"
    wait_until(lambda: a.agent.status()["caught_up"])
    status = report(a, "status")
    [shard] = status["shards"]
    assert (shard["master"], shard["holder"]) == (f"127.0.0.1:{a.redis.port}", status["agent"])

    output(a, "pause", "b")
    wait_until(lambda: b.agent.metric("rreplay_peer_up") == 0)
    for site, value in ((a, HOSTILE), (b, b"later")):
        site.client().set(HOSTILE, value)
        wait_until(lambda site=site: site.agent.metric("rreplay_peer_pending_bytes") > 0)
    wait_until(
        lambda: "b was still behind" in failure(a.agent.cli("wait", "--to", "b", "--timeout", "200ms"))
    )
    wait_until(lambda: a.agent.metric("rreplay_peer_lag_seconds", peer="b") > 1)
    assert a.agent.metric("rreplay_window_held_by", peer="b") == 1
    assert re.search(r"NOT caught up.*paused.*b has yet to apply.*<-> b +paused", output(a, "status"), re.S)
    [ring] = [ring for ring in report(a, "backlog", "list")["rings"] if ring["origin"].startswith("a/")]
    assert 0 < ring["offsets"]["b"] < ring["write_offset"]
    assert a.agent.ready()

    output(a, "resume", "b")
    group.wait_equal()
    [conflict] = report(a, "conflicts", "--key", HOSTILE_TEXT, "--since", "5m")["conflicts"]
    assert conflict["loser"]["words"] == ["SET", HOSTILE_TEXT, HOSTILE_TEXT]
    assert (conflict["loser"]["site"], conflict["winner"]["site"]) == ("a", "b")
    assert f"SET {HOSTILE_TEXT} {HOSTILE_TEXT}" in output(a, "conflicts")
    assert report(a, "conflicts", "--key", "first")["conflicts"] == []
    explained = report(a, "explain", HOSTILE_TEXT)
    at_a, at_b = explained["sites"]
    assert at_a["digest"] == at_b["digest"] != report(a, "explain", "first")["sites"][0]["digest"]
    assert [write["command"][2] for write in explained["writes"]][:2] == [HOSTILE_TEXT, "later"]
    assert "not another site" in failure(a.agent.cli("wait", "--to", "nowhere"))


def test_explain_neither_asks_nor_tells_a_site_outside_the_route(lab):
    a, b = group = lab.sites("a", "b", settings={"routes": [{"keys": "own:*", "sites": ["a"]}]})
    group.barrier()
    a.client().set("own:1", 1)
    at_a, at_b = report(a, "explain", "own:1")["sites"]
    assert at_a["digest"] and at_b["error"].startswith("not asked")
    at_a, _ = report(b, "explain", "own:1")["sites"]
    assert "digest" not in at_a and at_a["error"].startswith("not told")


def test_wait_covers_every_shard_of_a_cluster(lab):
    a, b = lab.sites("a", "b", redis={"a": lab.cluster()})
    pipeline = a.client().pipeline()
    for number in range(5000):
        pipeline.set(f"key:{number}", number)
    pipeline.execute()
    output(a, "wait", "--to", "b")
    assert len(b.client().keys("key:*")) == 5000
    assert len({shard["master"] for shard in a.agent.status()["shards"]}) == 3
    assert len({site["digest"] for site in report(a, "explain", "key:7")["sites"]}) == 1


def test_the_backlog_is_read_with_and_without_the_agent(lab):
    a, b = group = lab.sites("a", "b")
    command = [sys.executable, "-m", "rreplay", "backlog", "tail", "--data-dir", b.agent.data_dir]
    with subprocess.Popen(
        [*command, "--key", "followed", "-n", "1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tail:
        try:
            assert "Following" in tail.stderr.readline()
            a.client().mset({"other": "followed", "followed": HOSTILE})
            line = tail.communicate(timeout=30)[0]
        finally:
            tail.kill()
    path = " ".join(f"RREPLAY {uuid.UUID(bytes=site_uuid(name))}" for name in "ab")
    assert re.fullmatch(re.escape(f"{path} (SET followed {HOSTILE_TEXT}) 0 ") + r"\d{16}\n", line)

    a.client(3).expire("missing", 5)
    a.client(3).incrby("n", 5)
    group.wait_equal()
    assert b.agent.stop() == 0
    assert "is not running" in failure(b.agent.cli("status"))
    assert output(b, "backlog", "dump", "--key", "followed") == line
    [entry] = report(b, "backlog", "dump", "--origin", "a", "--db", "3")
    assert entry["command"] == ["INCRBY", "n", "5"]
    later = report(b, "backlog", "dump", "--origin", entry["origin"], "--offset", entry["offset"])
    assert later == report(b, "backlog", "dump", "--origin", "a")[-len(later) :]
    assert entry in later
    assert report(b, "backlog", "dump", "--until", "1h") == []
    assert {ring["origin"][0] for ring in report(b, "backlog", "list")["rings"]} == {"a", "b"}

    output(b, "backlog", "check")
    segment = min(next((b.agent.data_dir / "rings").glob("a*.ring")).iterdir())
    segment.write_bytes(segment.read_bytes().replace(b"RREPLAY\x01", b"RREPLAY\x02", 1))
    assert "damaged" in failure(b.agent.cli("backlog", "check"))


def test_a_secret_is_rotated_and_every_agent_restarted_with_exact_totals(lab):
    group = lab.sites("a", "b", "c")
    old, new, done = group.settings["secret"], secrets.token_hex(32), threading.Event()

    def count(client):
        total = 0
        while not done.wait(0.002):
            client.incr("total")
            total += 1
        return total

    with ThreadPoolExecutor() as pool:
        counts = [pool.submit(count, site.client()) for site in group]
        try:
            for site in group:
                site.configure(secret=new, old_secret=old)
                assert site.agent.stop() == 0
                site.agent.start()
                group.barrier()
            for site in group:
                site.configure(old_secret=None)
                reload(site.agent)
                group.barrier()
        finally:
            done.set()
    group.wait_equal()
    assert {int(site.client().get("total")) for site in group} == {sum(count.result() for count in counts)}
    for agent in group.agents:
        shown = agent.log() + agent.get("/metrics")[1] + agent.cli("status", "--json").stdout
        assert old not in shown
        assert new not in shown

    stale = group["c"]
    stale.configure(secret=old)
    reload(stale.agent)
    wait_until(lambda: "secret" in " ".join(stale.agent.status()["problems"]))


def test_a_reload_changes_the_filter_and_a_wrong_one_changes_nothing(lab):
    a, b = group = lab.sites("a", "b", settings={"log_format": "json"})
    a.configure(filter={"exclude": ["local:*"]})
    reload(a.agent)
    wait_until(lambda: "exclude has local:*" in report(a, "explain", "local:1")["filter"])

    a.configure(filter={"exclude": None}, backlog_sise="1gb")
    a.agent.reload()
    wait_until(lambda: "did you mean backlog_size" in a.agent.log())
    assert a.agent.metric("rreplay_reloads_failed_total") == 1
    assert "did you mean backlog_size" in failure(a.agent.cli("doctor"))
    assert "keeping the old config" in " ".join(report(a, "status")["problems"])
    a.client().set("local:a", 1)
    b.client().set("local:b", 1)
    group.barrier()
    assert (a.client().keys("local:*"), b.client().keys("local:*")) == ([b"local:a"], [b"local:b"])
    assert {json.loads(line)["site"] for line in a.agent.log().splitlines()} == {"a"}


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
def test_the_main_features_run_under_exactly_the_printed_acl(lab, kind):
    is_cluster = kind == "cluster"
    settings = {"redis_username": "agent", "redis_password": "p@ss word/#%", "publish": ["news"]}
    redis = {"b": lab.cluster()} if is_cluster else {}
    a, b = group = lab.sites("a", "b", redis=redis, settings=settings | {"notifications": 10}, start=False)
    for site in group:
        line = output(site, "acl", *["--cluster"] * (is_cluster and site is b))
        assert "p@ss" not in line
        for master in site.masters():
            master.admin.execute_command(*shlex.split(line))
    for site in group:
        site.client().hset("old", "from", site.name)
    group.start()
    group.barrier()
    group.cut(a, b)
    for site in group:
        client = site.client()
        client.set("contended", site.name)
        client.append("text", site.name)
        client.incr("count")
        client.rpush("list", site.name, site.name)
        client.lpop("list")
        client.xadd("stream", {"from": site.name})
        client.zadd("ranks", {site.name: 1})
        client.set(f"brief:{site}", 1, px=20)
    a.client().mset({f"bulk:{{x}}{number}": number for number in range(1000)})
    a.client().function_load("#!lua name=lib\nredis.register_function('one', function() return 1 end)")
    a.client().publish("news", "hello")
    group.heal()
    group.wait_equal()
    assert b.client().get("count") == b"2"
    winner = a.client().hget("old", "from").decode()
    [loser] = [site for site in group if site.name != winner]
    output(loser, "conflicts", "restore", "old", "--yes")
    wait_until(lambda: group[winner].client().hget("old", "from") == loser.name.encode())
    b.agent.restart()
    group.barrier()  # an agent is ready before its links are up
    for arguments in (
        ["doctor"],
        ["verify"],
        ["repair", "--yes"],
        ["reconcile", "--dry-run"],
        ["explain", "count"],
        ["wait", "--to", "a"],
    ):
        output(b, *arguments)
    a.client().flushdb()
    group.wait_equal()
    assert not b.client().exists("count")
    assert [
        master.admin.acl_log() for site in group for master in site.masters() if master.admin.acl_log()
    ] == []


def test_doctor_names_each_fault_and_its_fix_and_run_logs_them(lab):
    server = lab.redis(
        *("--repl-backlog-size", "1mb", "--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"),
        *("--client-output-buffer-limit", "replica 8mb 4mb 60"),
    )
    managed = lab.redis("--rename-command", "PSYNC", "", "--min-replicas-to-write", "1")
    a, b, c = lab.sites("a", "b", "c", redis={"a": server, "b": managed}, start=False)

    def faults(site, exit_code):
        result = site.agent.cli("doctor", "--json")
        assert result.returncode == exit_code, result.stderr
        return {
            f["check"]: "{detail}; {fix}".format(**f)
            for f in json.loads(result.stdout)["findings"]
            if f["fix"]
        }

    found = faults(b, 1)
    assert "managed services" in found["psync"]
    assert "depend on the agent" in found["min-replicas-to-write"]
    assert "permissions" not in found
    c.redis.admin.execute_command("ACL", "SETUSER", "default", "-restore", "-psync")
    found = faults(c, 1)
    assert "denied: restore;" in found["permissions"]
    assert "rreplay acl" in found["psync"]

    a.agent.start(wait=False)
    wait_until(lambda: "peer (b)" in a.agent.log())
    found = faults(a, 1)
    assert found.keys() - {"disk"} == {"backlog", "eviction", "output buffer", "peer"}
    assert "CONFIG SET repl-backlog-size" in found["backlog"]
    assert "CONFIG SET repl-backlog-size" in a.agent.log()


def test_a_deep_data_dir_works_is_private_and_systemd_is_told(lab):
    data_dir = lab.dir / ("deep" * 40) / "data"
    a, _ = group = lab.sites("a", "b", site_settings={"a": {"data_dir": data_dir}}, start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path := str(lab.dir / "notify"))
        a.agent.env["NOTIFY_SOCKET"] = path
        group.start()
        assert select.select([manager], [], [], 30)[0]
        assert manager.recv(100) == b"READY=1"
    group.barrier()
    assert report(a, "status")["site"] == "a"
    assert (data_dir / "control.sock").is_socket()
    a.agent.freeze()  # it replaces files as it runs
    assert [path for path in (data_dir, *data_dir.rglob("*")) if path.stat().st_mode & 0o077] == []
    a.agent.thaw()
    assert "another agent is using" in failure(a.agent.cli("run"))
    assert [a.agent.get(page)[0] for page in ("/healthz", "/readyz?verbose", "/")] == [200, 200, 404]


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("http", "set `http`"),
        ("listen", "set listen"),
        ("password", "check the user"),
        ("acl", "rreplay acl"),
    ],
)
def test_run_stops_with_one_line_that_names_the_fix(lab, fault, advice):
    [a] = lab.sites("a", start=False)
    if fault == "password":
        a.configure(redis_password="not-the-password")
    elif fault == "acl":
        a.redis.admin.execute_command("ACL", "SETUSER", "default", "-eval", "-evalsha")
    else:
        a.configure(**{fault: f"127.0.0.1:{a.redis.port}"})
    result = a.agent.cli("run", timeout=30)
    assert result.returncode == 1
    assert advice in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert "not-the-password" not in result.stderr


def test_data_dir_shrinks_to_a_new_budget_and_stable_frames_are_erased_by_age(lab):
    a, _ = group = lab.sites("a", "b", settings={"backlog_size": "16mb"})
    for _ in range(24):
        a.client().set("blob", os.urandom(500_000))
        group.barrier()
    assert directory_size(a.agent.data_dir) > 10 << 20
    a.configure(disk_budget="6mb")
    reload(a.agent)
    wait_until(lambda: directory_size(a.agent.data_dir) <= 6 << 20)
    assert report(a, "backlog", "dump", "--key", "blob")
    a.configure(retention="1s")
    reload(a.agent)
    wait_until(lambda: not report(a, "backlog", "dump", "--key", "blob"))
    group.wait_equal()


def test_a_redis_that_is_down_is_waited_for(lab):
    [a] = lab.sites("a", start=False)
    a.redis.kill()
    a.agent.start(wait=False)
    wait_until(lambda: "waiting for Redis" in a.agent.cli("status").stdout)
    assert (a.agent.get("/healthz")[0], a.agent.get("/readyz")[0]) == (200, 503)
    a.redis.start()
    a.agent.wait_ready()


def test_the_readme_links_two_sites(lab):
    [script] = [block for block in (ROOT / "README.md").read_text().split("```") if "rreplay init" in block]
    script = script.removeprefix("sh").replace(
        "--daemonize yes", ">> redis.log &"
    )  # so that the lab can end them
    ports = {port: lab.port() for port in (7001, 7002, 7400, 7401, 9400, 9401)}
    edits = " ".join(f'-e s/:{old}\\"/:{new}\\"/' for old, new in ports.items())
    script = re.sub(r"(rreplay init .*)", lambda line: f"{line[1]}\nsed -i.old {edits} *.toml", script)
    script = re.sub(r"(--port|-p) (\d+)", lambda flag: f"{flag[1]} {ports[int(flag[2])]}", script)
    server = lab.redis().binary
    script = script.replace("redis-server", server).replace("redis-cli", server.replace("-server", "-cli"))
    shell = Process(lab.host, "shell")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell.spawn(
        ["sh", "-ec", f"cd {shlex.quote(str(shell.directory))}\n{script}"], os.environ | {"PATH": path}
    )
    assert shell.wait_exit(90) == 0, shell.log()
    assert "\nhello\nSite eu is caught up." in shell.log(), shell.log()
