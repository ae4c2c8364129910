import os
import re
from operator import attrgetter
from pathlib import Path

import pytest

from rreplay.config import Peer, Route, load_config
from rreplay.config.schema import SCHEMA
from rreplay.errors import UserError

SECRET = "0123456789abcdef" * 2
BASE = {"site": '"eu"', "redis": '"redis://127.0.0.1"', "secret": f'"{SECRET}"'}
MANUAL = Path(__file__).parents[2] / "docs/configuration.md"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load `text` below the required settings that it does not set itself, with variables as keywords."""
    for name in [name for name in os.environ if name.startswith("RREPLAY_")]:
        monkeypatch.delenv(name)

    def load(text="", without=(), mode=0o600, encoding="utf-8", newline="\n", **variables):
        base = [f"{k} = {v}\n" for k, v in BASE.items() if k not in without and not text.startswith(f"{k} =")]
        path = tmp_path / "rreplay.toml"
        path.write_text("".join(base) + text, encoding=encoding, newline=newline)
        path.chmod(mode)
        for name, value in variables.items():
            monkeypatch.setenv(f"RREPLAY_{name}", value)
        return load_config(path)

    return load


def test_three_lines_are_enough_and_listen_on_loopback(load):
    config = load()
    assert (config.listen, config.http) == (("127.0.0.1", 7400), ("127.0.0.1", 9400))
    assert config.redis.addresses == (("127.0.0.1", 6379),)
    assert (config.secrets, config.backlog_size, config.flush) == ((SECRET,), 4 << 30, "db")
    assert config.warnings == ()


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load("[peers.us]\n", encoding="utf-8-sig", newline="\r\n") == load("[peers.us]\n")


@pytest.mark.parametrize(
    ("line", "attribute", "expected"),
    [
        ('backlog_size = "4GB"', "backlog_size", 4 << 30),
        ('backlog_size = "1.5 GiB"', "backlog_size", 3 << 29),
        ("backlog_size = 4_194_304", "backlog_size", 4 << 20),
        ("disk_budget = 0", "disk_budget", None),
        ('retention = "0s"', "retention", 0),
        ('retention = "1h 30m"', "retention", 5400),
        ('retention = "2 days"', "retention", 172800),
        ('max_clock_skew = "500ms"', "max_clock_skew", 0.5),
        ("verify_interval = 90", "verify_interval", 90),
        ('sync_rate = "10 MB/s"', "sync_rate", 10 << 20),
        ('sync_rate = "80 Mbit/s"', "sync_rate", 10_000_000),
        ('listen = "[::]:7500"', "listen", ("::", 7500)),
        ('log_level = "DEBUG"', "log_level", "debug"),
        ('publish = "news.*"', "publish", ("news.*",)),
        ('filter.include = "a,b"', "filter.include", ("a,b",)),
        ("filter.databases = [0, 3]", "filter.databases", (0, 3)),
        ('redis = "redis://:p@s/s#w?:d@host/0"', "redis.password", "p@s/s#w?:d"),
        ('redis = "redis://us%40er:a%25b@host"', "redis.username", "us@er"),
        ('redis = "redis://:a%25b@host"', "redis.password", "a%b"),
        ('redis = "redis://:old@host"\nredis_password = "a%25b "', "redis.password", "a%25b "),
        ('redis = "rediss://[::1]:7000"', "redis.addresses", (("::1", 7000),)),
        ('redis = "rediss+sentinel://a,b:1/main"', "redis.addresses", (("a", 26379), ("b", 1))),
        ('redis = "rediss+sentinel://a/main"', "redis.master_name", "main"),
        ('redis = "rediss+sentinel://a/main"', "redis.tls", True),
        ('[peers.us]\ndirection = "send"', "peers", {"us": Peer(direction="send")}),
    ],
)
def test_values_are_parsed(load, line, attribute, expected):
    assert attrgetter(attribute)(load(line)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('backlog_sise = "4gb"', "did you mean backlog_size"),
        ('[peers.us]\naddress = "h:1"', "in peers.us; did you mean addresses"),
        ('[peers.us]\nflush = "all"', "move it above the first"),
        ('peers = ["us:7400"]', r"\[peers.NAME\]"),
        ('[peers."a/b"]', "'a/b' in peers must be a name"),
        ("[peers.eu]", "own name"),
        ("disk_budget = 10", 'disk_budget must be "4mb" or more'),
        ('site = "a\\nb"', "site must be a name"),
        ('"a\\nb" = 1', r"unknown setting 'a\\nb'"),
        ("site = eu", "not valid TOML.*line 3"),
        ('backlog_size = "1mb"', '"4mb" or more'),
        ('backlog_size = "4,5gb"', "must be a size"),
        ('retention = "-1h"', "must be a duration"),
        ('retention = "1 5m"', "must be a duration"),
        ('retention = "1 month"', "must be a duration"),
        ('retention = "1M"', "must be a duration"),
        ('sync_rate = "100Mb/s"', "bits or bytes"),
        ("write_quorum = 0", "1 or more"),
        ("write_quorum = true", "whole number"),
        ('flush = "yes"', 'one of "db", "all", "none"'),
        ('listen = "7400"', "host:7400"),
        ('listen = "a..b:7400"', "host:7400"),
        ("filter.include = []", "could mean all or none"),
        ("filter.databases = []", "could mean all or none"),
        ('[[routes]]\nkeys = "a*"\nsites = ["eu"]\nsites_from_key = true', "remove one"),
        ('listen = "h:70000"', "port from 1"),
        ('http = "127.0.0.1:7400"', "same address"),
        ('secret = "hunter2"', "shorter than 32"),
        ('secret_file = "x"', "both secret and secret_file"),
        ('old_secret_file = "absent"', "cannot read old_secret_file"),
        ('redis = "host:6379"', "must start with redis://"),
        ('redis = "redis://:hunter2"', "wrong address"),
        ('redis = "redis://hunter2@host"', "before the password"),
        ('redis = "redis://:hunter2@host/3"', "must not name a database"),
        ('redis = "redis+sentinel://host"', "master's name"),
        ('redis_tls.ca_file = "rreplay.toml"', "plain text"),
        ('tls.ca_file = "rreplay.toml"', "lacks cert_file and key_file"),
        ('tls.ca_file = "absent"', "cannot read tls.ca_file"),
        ('[[routes]]\nkeys = "a*"', r"routes\[1\] names no site"),
        ('[routes]\nkeys = "a*"\nsite = "eu"', "did you mean sites"),
    ],
)
def test_a_wrong_setting_gets_one_line_with_the_fix_and_no_secret(load, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load(text)
    assert not re.search(f"\n|hunter2|{SECRET}", str(caught.value))


@pytest.mark.parametrize("name", BASE)
def test_a_missing_setting_is_named(load, name):
    with pytest.raises(UserError, match=f"{name} is missing"):
        load(without=[name])


def test_an_unreadable_file_is_named(load, tmp_path):
    with pytest.raises(UserError, match="cannot read the config"):
        load_config(tmp_path / "absent")
    with pytest.raises(UserError, match="save it as UTF-8"):
        load(encoding="utf-16")


def test_secret_files_are_found_beside_the_config_and_trimmed(load, tmp_path):
    (tmp_path / "new").write_bytes(b"\xef\xbb\xbf" + b"n" * 32 + b"\r\n")
    config = load(f'secret_file = "new"\nold_secret = "{SECRET}"\ndata_dir = "d"', without=["secret"])
    assert (config.secrets, config.data_dir) == (("n" * 32, SECRET), tmp_path / "d")


def test_own_certificates_need_no_secret(load):
    files = ", ".join(f'{name}_file = "rreplay.toml"' for name in ("ca", "cert", "key"))
    config = load(f"tls = {{{files}}}", without=["secret"])
    assert (config.secrets, config.tls.key_file) == ((), config.path)


def test_a_readable_config_draws_a_warning_only_if_it_holds_a_secret(load):
    assert "chmod 600" in load(mode=0o644).warnings[0]
    assert load(mode=0o644, without=["secret"], SECRET=SECRET).warnings == ()


def test_no_secret_is_in_the_repr(load):
    shown = repr(load('redis = "redis://:hunter2@host"\nsentinel_password = "hunter3"'))
    assert "host" in shown
    assert not re.search(f"hunter|{SECRET}", shown)


def test_a_route_takes_the_sites_rollback_unless_it_has_its_own(load):
    routes = '{keys = "a*", sites = ["eu"]}, {keys = "to:*", sites_from_key = true, rollback = false}'
    assert load(f"rollback = true\nroutes = [{routes}]").routes == (
        Route(keys="a*", sites=("eu",), rollback=True),
        Route(keys="to:*", sites_from_key=True),
    )


def test_the_environment_overrides_the_file(load):
    config = load(
        'secret_file = "absent"\n[peers.us-East]\ndirection = "send"',
        without=["secret"],
        SECRET="1" * 32,
        SITE="7",
        READ_ONLY="true",
        FLUSH="",
        FILTER__DATABASES="0, 2",
        FILTER__EXCLUDE='["a,b", "c"]',
        PEERS__US_EAST__ADDRESSES="[::1]:1,h:2",
        PEERS__CH__BANDWIDTH="1mb",
        ROUTES='[{keys = "a*", sites = ["ch"]}]',
    )
    assert (config.secrets, config.site, config.read_only, config.flush) == (("1" * 32,), "7", True, "db")
    assert (config.filter.databases, config.filter.exclude) == ((0, 2), ("a,b", "c"))
    assert config.routes == (Route(keys="a*", sites=("ch",)),)
    assert config.peers == {
        "us-East": Peer(addresses=(("::1", 1), ("h", 2)), direction="send"),
        "ch": Peer(bandwidth=1 << 20),
    }


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("BACKLOG_SISE", "BACKLOG_SIZE"),
        ("FILTER_EXCLUDE", "FILTER__EXCLUDE"),
        ("FILTERS__EXCLUDE", "FILTER__EXCLUDE"),
        ("EXCLUDE", "FILTER__EXCLUDE"),
        ("REDIS_URL", r"REDIS\?"),
    ],
)
def test_a_misspelt_variable_is_refused(load, typed, meant):
    with pytest.raises(UserError, match=f"did you mean RREPLAY_{meant}"):
        load(**{typed: "1"})


def test_foreign_variables_are_ignored(load):
    foreign = (
        "PORT",
        "SERVICE_HOST",
        "PEERS_SERVICE_HOST",
        "PEERS_PORT_7400_TCP",
        "REDIS_PORT",
        "TEST_SERVER",
    )
    assert load() == load(**dict.fromkeys(foreign, "1"))


def test_a_wrong_variable_is_named(load):
    with pytest.raises(UserError, match="RREPLAY_WRITE_QUORUM must be a whole number"):
        load(WRITE_QUORUM="two")


def test_the_manual_names_every_setting_and_its_example_loads(load):
    manual = MANUAL.read_text()
    tables = [SCHEMA, SCHEMA["tls"], SCHEMA["filter"], SCHEMA["routes"][0], SCHEMA["peers"]["*"]]
    assert [name for table in tables for name in table if not re.search(rf"`\[*{name}\b", manual)] == []
    example = manual.split("```toml\n")[1].split("```")[0]
    assert list(load(example, without=BASE, SECRET=SECRET).peers) == ["us"]
