"""A master, its replicas and the Sentinels that watch them."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

import redis

from rreplay.lab.host import LOOPBACK, Host
from rreplay.lab.servers import Server, client_options, url_credentials
from rreplay.lab.waiting import wait_until


class _Watcher(Server):
    def command(self) -> list[str]:
        return [self.binary, str(self.directory / "sentinel.conf"), "--sentinel"]


class Sentinel:
    master_name = "mymaster"

    def __init__(
        self,
        host: Host,
        replicas: int,
        sentinels: int,
        args: Sequence[object],
        binary: str | None,
        password: str | None,
    ) -> None:
        self._host, self._password = host, password
        self.nodes = [Server(host, args, binary, password) for _ in range(1 + replicas)]
        master, *followers = self.nodes
        master.start()
        for node in followers:
            node.start("--replicaof", LOOPBACK, master.port)
            node.wait_following(master)
        self.sentinels: list[Server] = [_Watcher(host, binary=binary) for _ in range(sentinels)]
        ids = {watcher: secrets.token_hex(20) for watcher in self.sentinels}
        for watcher in self.sentinels:
            (watcher.directory / "sentinel.conf").write_text(self._config(watcher, ids))
            watcher.start()
        wait_until(self._replicas_known, what="the Sentinels to reach the replicas")
        for node in followers:
            node.wait_streaming(master)

    @property
    def url(self) -> str:
        addresses = ",".join(f"{LOOPBACK}:{watcher.port}" for watcher in self.sentinels)
        return f"redis+sentinel://{url_credentials(self._password)}{addresses}/{self.master_name}"

    def client(self, db: int = 0, **options: Any) -> Any:
        """A client that asks the Sentinels for the master whenever it connects."""
        addresses = [(LOOPBACK, watcher.port) for watcher in self.sentinels]
        manager: Any = redis.Sentinel(addresses, sentinel_kwargs=client_options(None))
        client = manager.master_for(self.master_name, db=db, **client_options(self._password) | options)
        self._host.cleanup.callback(client.close)
        return client

    def master(self) -> Server:
        """The master that all running Sentinels name."""

        def agreed() -> Server | None:
            ports = {w.admin.sentinel_master(self.master_name)["port"] for w in self._watching()}
            return next((node for node in self.nodes if {node.port} == ports), None)

        return wait_until(agreed, what="the Sentinels to agree")

    def masters(self) -> list[Server]:
        return [self.master()]

    def replicas(self) -> list[Server]:
        master = self.master()
        return [node for node in self.nodes if node.running and node is not master]

    def failover(self) -> Server:
        """Run SENTINEL FAILOVER and return the new master. Sentinel demotes the old one seconds later."""
        old = self.master()
        wait_until(
            lambda: self._watching()[0].admin.execute_command("SENTINEL", "FAILOVER", self.master_name),
            60,
            "a replica fit for promotion",
            ignore=(redis.ResponseError,),
        )
        return self._successor(old)

    def kill_master(self) -> Server:
        """SIGKILL the master, and return the replica that the Sentinels promote."""
        old = self.master()
        old.kill()
        return self._successor(old)

    def _successor(self, old: Server) -> Server:
        wait_until(lambda: self.master() is not old, 60, "a new master")
        return self.master()

    def _watching(self) -> list[Server]:
        return [watcher for watcher in self.sentinels if watcher.running]

    def _replicas_known(self) -> bool:
        return all(
            sum(
                replica["master-link-status"] == "ok" for replica in w.admin.sentinel_slaves(self.master_name)
            )
            == len(self.nodes) - 1
            for w in self.sentinels
        )

    def _config(self, watcher: Server, ids: dict[Server, str]) -> str:
        """Names every member, which saves the seconds that discovery takes."""
        name = self.master_name
        master, *followers = self.nodes
        rules = [
            f"myid {ids[watcher]}",
            f"monitor {name} {LOOPBACK} {master.port} {len(ids) // 2 + 1}",
            f"down-after-milliseconds {name} 2000",
            f"failover-timeout {name} 4000",
            *(f"known-replica {name} {LOOPBACK} {node.port}" for node in followers),
            *(f"known-sentinel {name} {LOOPBACK} {w.port} {ids[w]}" for w in ids if w is not watcher),
        ]
        if self._password:
            rules.append(f"auth-pass {name} {json.dumps(self._password, ensure_ascii=False)}")
        return "\n".join([f"port {watcher.port}", f"bind {LOOPBACK}", *(f"sentinel {r}" for r in rules), ""])
