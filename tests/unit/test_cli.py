import json
import os
import re
import subprocess
import sys
from pathlib import Path

import fakeredis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from rreplay.agent.console.checks import ServerFacts, check_peers, check_server, check_version
from rreplay.agent.console.text import escape
from rreplay.backlog.conflicts import ConflictLog, Record, Side
from rreplay.cli import app
from rreplay.cli.acl import acl
from rreplay.cli.init import init
from rreplay.cli.options import key_bytes
from rreplay.config import load_config
from rreplay.core.readable import redis_commands
from rreplay.core.tailing.commands import normal_form
from rreplay.errors import UserError, find_user_error

ROOT = Path(__file__).parents[2]


@given(st.binary() | st.text().map(str.encode))
def test_any_key_prints_safely_and_can_be_typed_back(key):
    assert escape(key).isprintable()
    assert key_bytes(escape(key)) == key


def test_printed_commands_do_what_the_captured_ones_did():
    written = [
        *("SET s 1 PXAT 99999999999999", "SET s 2 KEEPTTL", "DECRBY s 5", "APPEND t x", "RENAME t u"),
        *("RPUSH l a b c d", "LINSERT l BEFORE b z", "LPOP l", "RPOPLPUSH l m", "LTRIM l 0 1"),
        *("PEXPIREAT l 99999999999999", "ZADD z 1 a 2 b", "ZPOPMIN z", "SADD p 1", "SUNIONSTORE q p"),
        "XADD x 1-1 f v",
    ]
    original, replayed = (fakeredis.FakeRedis(server=fakeredis.FakeServer()) for _ in range(2))
    for line in written:
        original.execute_command(*line.split())
        for name, *arguments in redis_commands(list(normal_form(line.encode().split(), {}))):
            replayed.execute_command(name.decode(), *arguments)

    def state(client):
        values = [
            client.mget("s", "u"),
            client.lrange("l", 0, -1),
            client.lrange("m", 0, -1),
            client.xrange("x"),
        ]
        deadlines = {key: client.pexpiretime(key) for key in client.scan_iter()}
        return values, client.zrange("z", 0, -1), client.smembers("q"), deadlines

    assert state(replayed) == state(original)
    assert replayed.lrange("l", 0, -1) == [b"z", b"b"]


def test_a_users_error_is_found_inside_exception_groups():
    error = UserError("fix it")
    assert find_user_error(ExceptionGroup("", [OSError(), ExceptionGroup("", [error])])) is error
    assert find_user_error(ExceptionGroup("", [OSError()])) is None


def test_the_conflict_log_is_bounded_and_outlives_a_torn_line(tmp_path):
    log = ConflictLog(tmp_path)
    log.file_bytes = 2000
    for number in range(200):
        log.write([Record(1, "lost", 0, b"%d" % number, Side("a", number, "set"))])
        if number == 198:
            with log.path.open("ab") as file:
                file.write(b'{"version":1,"rea')
    assert [record.key for record in log.read()][-3:] == [b"197", b"198", b"199"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 4500


def test_init_writes_private_configs_that_match_and_overwrites_nothing(tmp_path):
    hosts = ["eu=eu.example.com", "us east=[2001:db8::1]:7500"]
    init(['eu=redis://:p"a\\ss@127.0.0.1', "us east"], hosts, tmp_path)
    eu, us = (load_config(tmp_path / f"{name}.toml") for name in ("eu", "us east"))
    assert (eu.secrets, eu.warnings, eu.redis.password) == (us.secrets, (), 'p"a\\ss')
    assert eu.peers["us east"].addresses == (("2001:db8::1", us.listen[1]),)
    assert us.peers["eu"].addresses == (("eu.example.com", eu.listen[1]),)
    with pytest.raises(UserError, match="overwrites nothing"):
        init(["eu", "us east"], hosts, tmp_path)


@pytest.mark.parametrize(
    ("sites", "hosts", "message"),
    [
        (["eu", "us"], [], "share one Redis"),
        (["eu", "../us"], [], "must be a name"),
        (["eu", "EU"], [], "twice"),
        (["eu", "us"], ["us=us.example.com"], "every site a --host"),
        (["eu=localhost:6379", "us"], [], "must start with redis://"),
    ],
)
def test_init_refuses_sites_that_could_not_link(tmp_path, sites, hosts, message):
    with pytest.raises(UserError, match=message):
        init(sites, hosts, tmp_path)
    assert os.listdir(tmp_path) == []


def faults(rate=0, may_configure=True, clock_lead_s=0, **info):
    info = {"role": "master", "repl_backlog_size": str(64 << 20), "maxmemory": "0"} | info
    server = {
        "client-output-buffer-limit": f"normal 0 0 0 slave {256 << 20} {64 << 20} 60",
        "min-replicas-to-write": "0",
        "notify-keyspace-events": "",
    }
    facts = ServerFacts("r", info, server, rate, None, [], may_configure, clock_lead_s)
    return {finding.check for finding in check_server(facts) if finding.level != "ok"}


def test_doctor_weighs_buffers_against_the_write_rate():
    assert faults(rate=1 << 20) == set()
    assert faults(rate=2 << 20) == {"backlog", "output buffer"}


def test_doctor_notices_old_servers_full_memory_clocks_and_missing_events(tmp_path):
    assert check_version("r", {"redis_version": "6.2.14"}).level == "error"
    assert faults(maxmemory="100", used_memory="95", maxmemory_policy="noeviction") == {"eviction"}
    assert faults(may_configure=False, clock_lead_s=-3) == {"keyspace events", "clock"}
    init(["eu", "us=redis://127.0.0.1:1"], None, tmp_path)
    for skew, level in ((0.1, "ok"), (-5, "warning"), (90, "error")):
        peers = {"us": {"state": "up", "clock_skew_s": skew, "round_trip_s": 0.1}}
        assert list(check_peers(load_config(tmp_path / "eu.toml"), peers))[-1].level == level


def test_the_command_line_loads_nothing_heavy_before_a_command_runs():
    code = "import sys, rreplay.cli, rreplay.agent.console.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"asyncio", "cryptography", "prometheus_client", "redis", "rich"} & set(loaded.split())


def test_the_manual_has_every_command_and_no_dead_link():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, command in get_command(app).commands.items():
        for words in [f"{name} {sub}" for sub in getattr(command, "commands", ())] or [name]:
            assert f"`{words}" in manual
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_acl_narrows_a_user_and_replaces_only_a_password_that_it_knows(lab, tmp_path, capsys):
    admin, config = lab.redis("--acl-pubsub-default", "allchannels").admin, tmp_path / "rreplay.toml"

    def granted(login):
        config.write_text(f'site = "a"\nredis = "redis://{login}@127.0.0.1"\nsecret = "{"s" * 32}"')
        acl(config, json=True)
        admin.execute_command("ACL", "SETUSER", "agent", *json.loads(capsys.readouterr().out)["rules"])
        return admin.acl_getuser("agent")

    admin.execute_command("ACL", "SETUSER", "agent", "on", ">old", "+@all", "allkeys")
    before = admin.acl_getuser("agent")["passwords"]
    user = granted("agent:")
    assert user["passwords"] == before
    assert "&*" not in user["channels"]
    assert "+@all" not in user["categories"]
    [password] = granted("agent:new")["passwords"]
    assert [password] != before
