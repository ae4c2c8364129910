"""TLS, ACL users, host names and IPv6 between an agent and its Redis."""

import pytest
import trustme
from cluster_kit import counting

from rreplay.lab import wait_until


@pytest.fixture
def files(tmp_path):
    """The server's certificate names `localhost` and no address."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("localhost", "agent"):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    return tmp_path


def server_tls(files):
    pem = files / "localhost.pem"
    return {"tls-cert-file": pem, "tls-key-file": pem, "tls-ca-cert-file": files / "ca.pem"}


def agent_tls(files):
    return {"ca_file": files / "ca.pem", "cert_file": files / "agent.pem", "key_file": files / "agent.pem"}


def serve_tls(lab, server, files, **settings):
    settings = server_tls(files) | {"tls-port": (port := lab.port())} | settings
    server.stop()
    server.start(*(word for name, value in settings.items() for word in (f"--{name}", value)))
    return port


def count_through(lab, servers, **settings):
    group = lab.sites("a", "b", redis={"a": servers}, site_settings={"a": settings})
    with counting(group) as counters:
        pass
    counters.check()
    return [shard["master"] for shard in group["a"].agent.status()["shards"]]


def test_a_cluster_with_tls_host_names_and_an_acl_user(lab, files):
    servers = lab.cluster(2)
    settings = {"tls-cluster": "yes", "cluster-announce-hostname": "localhost"}
    ports = [serve_tls(lab, node, files, **settings) for node in servers.nodes]
    for node in servers.nodes:
        node.admin.execute_command("ACL SETUSER", "agent", "on", ">s3cret", "~*", "&*", "+@all")
    for node in servers.nodes:
        wait_until(lambda n=node: len(n.admin.execute_command("CLUSTER", "NODES").split(b",localhost")) == 3)
    servers.wait_settled()
    url = f"rediss://agent:s3cret@localhost:{ports[0]}"
    masters = count_through(lab, servers, redis=url, redis_tls=agent_tls(files))
    assert set(masters) == {f"localhost:{port}" for port in ports}


def test_sentinel_with_tls_and_its_own_password(lab, files):
    master = lab.redis(password="data")
    port, sentinel_port = serve_tls(lab, master, files), lab.port()
    [watcher] = lab.sentinel(replicas=0, sentinels=1).sentinels
    watcher.stop()
    lines = [
        *(f"port {watcher.port}", f"tls-port {sentinel_port}", "bind 127.0.0.1", "requirepass watch"),
        *(f"{name} {path}" for name, path in server_tls(files).items()),
        *("tls-replication yes", "sentinel resolve-hostnames yes", "sentinel announce-hostnames yes"),
        *(f"sentinel monitor main localhost {port} 1", "sentinel auth-pass main data"),
    ]
    (watcher.directory / "sentinel.conf").write_text("\n".join(lines))
    watcher.start()
    url = f"rediss+sentinel://:data@localhost:{lab.port()},localhost:{sentinel_port}/main"
    masters = count_through(lab, master, redis=url, sentinel_password="watch", redis_tls=agent_tls(files))
    assert masters == [f"localhost:{port}"]


def test_a_cluster_that_announces_ipv6(lab):
    servers = lab.cluster(2, args=["--bind", "127.0.0.1", "::1", "--cluster-announce-ip", "::1"])
    masters = count_through(lab, servers, redis=f"redis://[::1]:{servers.nodes[0].port}")
    assert set(masters) == {f"[::1]:{node.port}" for node in servers.nodes}


def test_a_server_certificate_from_another_authority_is_refused(lab, files):
    server = lab.redis()
    url = f"rediss://localhost:{serve_tls(lab, server, files)}"
    [a] = lab.sites("a", redis={"a": server}, settings={"redis": url}, start=False)
    a.agent.start(wait=False)
    wait_until(lambda: "certificate verify failed" in a.agent.log())
    assert not a.agent.ready()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis+sentinel://127.0.0.1:{}/other", "watches no master named 'other'"),
        ("redis://127.0.0.1:{}", "is a Sentinel"),
    ],
)
def test_a_wrong_sentinel_address_is_named(lab, url, message):
    servers = lab.sentinel(replicas=0, sentinels=1)
    settings = {"redis": url.format(servers.sentinels[0].port)}
    [a] = lab.sites("a", redis={"a": servers}, settings=settings, start=False)
    result = a.agent.cli("run")
    assert result.returncode == 1
    assert message in result.stderr
