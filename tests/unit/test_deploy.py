import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from rreplay.agent.console import metrics
from rreplay.config import load_config

DEPLOY = Path(__file__).parents[2] / "deploy"
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
SECRET = "s" * 32


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_kubernetes_manifests_fit_the_schema_and_their_config_loads(path, tmp_path, monkeypatch):
    documents = list(yaml.safe_load_all(path.read_text()))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
    by_kind = {document["kind"]: document for document in documents}
    agent = by_kind["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]
    for variable in agent["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", SECRET).replace("$(POD_IP)", "192.0.2.1"))
    (file := tmp_path / "rreplay.toml").write_text(by_kind["ConfigMap"]["data"]["rreplay.toml"])
    config = load_config(file)
    assert config.warnings == ()
    assert [port["containerPort"] for port in agent["ports"]] == [config.listen[1], config.http[1]]
    assert str(config.data_dir.parent) in [mount["mountPath"] for mount in agent["volumeMounts"]]


def test_the_compose_and_systemd_configs_load_and_name_services_that_exist(monkeypatch):
    monkeypatch.setenv("RREPLAY_SECRET", SECRET)
    assert load_config(DEPLOY / "systemd/rreplay.toml").data_dir == Path("/var/lib/rreplay")
    services = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]
    for site in ("eu", "us"):
        config = load_config(DEPLOY / f"compose/{site}.toml")
        addresses = [*config.redis.addresses, *(a for peer in config.peers.values() for a in peer.addresses)]
        assert {host for host, _ in addresses} <= services.keys()
    mounts = [volume.partition(":")[0] for service in services.values() for volume in service["volumes"]]
    assert all((DEPLOY / "compose" / mount).is_file() for mount in mounts if mount.startswith("."))


@needs("docker-compose")
def test_compose_accepts_its_file_only_with_a_secret():
    def exit_code(secret):
        command = ["docker-compose", "-f", DEPLOY / "compose/compose.yaml", "config", "--quiet"]
        return subprocess.run(command, env=os.environ | {"RREPLAY_SECRET": secret}).returncode

    assert exit_code(SECRET) == 0
    assert exit_code("") != 0


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "systemd/rreplay.service").read_text()
    (file := tmp_path / "rreplay.service").write_text(
        unit.replace("/opt/rreplay/bin/rreplay", sys.executable)
    )
    result = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rreplay.service" not in result.stderr


def test_each_counter_that_an_alert_watches_starts_at_zero():
    alerts = (Path(__file__).parents[2] / "deploy/prometheus/alerts.yml").read_text()
    watched = re.findall(r'increase\((\w+)\{\w+=~?"([\w|]+)"', alerts)
    fresh = metrics._counts(defaultdict(int, counts={}, conflicts={}, rejected={}))
    present = {(name, value) for name, labels in metrics.samples_of(fresh) for _, value in labels}
    assert watched
    assert {(name, value) for name, values in watched for value in values.split("|")} <= present
