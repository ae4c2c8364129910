import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from rreplay.lab.host import LOOPBACK, Process
from rreplay.lab.waiting import wait_until

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")) and not os.environ.get("CI"),
    reason="prometheus and promtool are not on PATH; `make test` gets them where there is apt",
)


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus(Process):
    def __init__(self, lab, rules):
        super().__init__(lab.host, "prometheus")
        self.port = lab.port()
        targets = [f"{LOOPBACK}:{agent.http_port}" for agent in lab.agents]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "rreplay", "static_configs": [{"targets": targets}]}],
        }
        (self.directory / "rules.yml").write_text(
            json.dumps({"groups": [{"name": "rreplay", "rules": rules}]})
        )
        (self.directory / "config.yml").write_text(json.dumps(config))
        self.spawn(
            [
                "prometheus",
                f"--config.file={self.directory / 'config.yml'}",
                f"--storage.tsdb.path={self.directory / 'data'}",
                f"--web.listen-address={LOOPBACK}:{self.port}",
            ]
        )
        wait_until(lambda: len(self.query("up == 1")) == len(targets), 60, "scrapes", (OSError, ValueError))

    def query(self, expression):
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=10)) as connection:
            connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            return json.load(connection.getresponse())["data"]["result"]


def test_the_dashboard_has_data_and_a_cut_link_fires_the_lag_alert(lab):
    a, b = group = lab.sites("a", "b")
    # The shipped rules, with the lag alert's 90 seconds of patience cut to 3.
    rules = [
        rule | {"expr": rule["expr"].replace("> 30", "> 2"), "for": "1s"}
        if "Lagging" in rule["alert"]
        else rule
        for rule in RULES
    ]
    prometheus = Prometheus(lab, rules)
    group.barrier()
    assert [agent.cli("verify").returncode for agent in group.agents] == [0, 0]

    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(queries) > 20
    for query in queries:
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        wait_until(
            lambda q=query: len({row["metric"]["instance"] for row in prometheus.query(q)}) == 2, 20, query
        )

    page = a.agent.get("/metrics")[1]
    promtool("check", "metrics", input=page)
    exported = set(re.findall(r"^# TYPE (\S+)", page, re.MULTILINE))
    assert set(re.findall(r"rreplay_\w+", ALERTS.read_text())) <= exported
    assert exported <= set(re.findall(r"rreplay_\w+", (ROOT / "docs/monitoring.md").read_text()))

    firing = 'ALERTS{alertname="RreplayPeerLagging", alertstate="firing"}'
    wait_until(lambda: not prometheus.query('ALERTS{alertstate="firing"}'))
    group.cut(a, b)
    wait_until(lambda: {row["metric"]["peer"] for row in prometheus.query(firing)} == {"a", "b"})
    group.heal()
    wait_until(lambda: not prometheus.query(firing))


def test_every_alert_passes_a_unit_test_and_has_a_runbook_entry():
    promtool("check", "config", ALERTS.with_name("prometheus.yml"))
    promtool("test", "rules", tests := ALERTS.with_name("alerts_test.yml"))
    cases = [case for test in yaml.safe_load(tests.read_text())["tests"] for case in test["alert_rule_test"]]
    names = {rule["alert"] for rule in RULES}
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == names
    assert set(re.findall(r"^## (Rreplay\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)) == names
