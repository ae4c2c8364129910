"""A Redis Cluster."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.cluster import ClusterNode, RedisCluster
from redis.crc import key_slot

from rreplay.lab.host import LOOPBACK, Host
from rreplay.lab.servers import Server, client_options, url_credentials
from rreplay.lab.waiting import wait_until

SLOTS = 16384
_FAILOVER_S = 6  # Redis gives up a manual one after five
_CLUSTER = (
    "--cluster-enabled",
    "yes",
    "--cluster-node-timeout",
    3000,
    "--cluster-replica-validity-factor",
    0,
)


def shard_of_slot(slot: int, shards: int) -> int:
    """Which of a new Cluster's masters owns the slot."""
    return slot * shards // SLOTS


class Cluster:
    def __init__(
        self,
        host: Host,
        shards: int,
        replicas: int,
        args: Sequence[object],
        binary: str | None,
        password: str | None,
    ) -> None:
        self._host, self._args, self._binary, self._password = host, args, binary, password
        self._bus_ports: dict[Server, int] = {}
        self.nodes: list[Server] = []
        started = [self._launch() for _ in range(shards * (1 + replicas))]
        for number, node in enumerate(started):
            node.wait_ready()
            node.admin.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            if number < shards:
                slots = [slot for slot in range(SLOTS) if shard_of_slot(slot, shards) == number]
                node.admin.execute_command("CLUSTER ADDSLOTSRANGE", slots[0], slots[-1])
            self._meet(node)
        for number, node in enumerate(started[shards:]):
            self._replicate(node, started[number % shards])
        self.wait_settled()

    @property
    def url(self) -> str:
        return f"redis://{url_credentials(self._password)}{LOOPBACK}:{self._running()[0].port}"

    def client(self, db: int = 0, **options: Any) -> Any:
        assert db == 0, "a Cluster has only database 0"
        seeds = [ClusterNode(LOOPBACK, node.port) for node in self._running()]  # type: ignore[no-untyped-call]
        client = RedisCluster(startup_nodes=seeds, **client_options(self._password) | options)
        self._host.cleanup.callback(client.close)
        return client

    def masters(self) -> list[Server]:
        """The running masters that own slots, in the order of their first slot."""
        return [node for node in dict.fromkeys(self.slot_owners()) if node and node.running]

    def replicas(self, master: Server) -> list[Server]:
        return [node for node in self._running() if node.admin.info().get("master_port") == master.port]

    def slot_owners(self) -> list[Server | None]:
        by_port = {node.port: node for node in self.nodes}
        owners: list[Server | None] = [None] * SLOTS
        for first, last, port, _ in self._layout(self._running()[0]):
            owners[first : last + 1] = [by_port[port]] * (last + 1 - first)
        return owners

    def master_of(self, key: str | bytes) -> Server:
        owner = self.slot_owners()[key_slot(key.encode() if isinstance(key, str) else key)]
        assert owner, "no master has that slot"
        return owner

    def node_id(self, node: Server) -> str:
        return str(node.admin.execute_command("CLUSTER MYID").decode())

    def add_node(self, replica_of: Server | None = None) -> Server:
        """Add a master without slots, or a replica."""
        node = self._launch()
        node.wait_ready()
        self._meet(node)
        if replica_of:
            self._replicate(node, replica_of)
        self.wait_settled()
        return node

    def failover(self, master: Server | None = None, mode: str | None = None) -> Server:
        """Promote a replica of `master` and return it. `mode` is FORCE or TAKEOVER."""
        replica = self.replicas(master or self.masters()[0])[0]

        def promoted() -> bool:
            """Redis lets a request lapse if the replica has just stood in an election."""
            if not replica.is_master():
                with suppress(redis.ResponseError, TimeoutError):
                    replica.admin.execute_command("CLUSTER FAILOVER", *filter(None, [mode]))
                    wait_until(replica.is_master, _FAILOVER_S)
            return replica.is_master()

        replica.wait_for(promoted, 30, "to be promoted")
        wait_until(lambda: replica in self.masters(), what="the promotion to be known")
        return replica

    def kill_master(self, master: Server | None = None) -> Server:
        """SIGKILL a master, and return the replica that the Cluster elects."""
        master = master or self.masters()[0]
        replicas = self.replicas(master)
        master.kill()
        return wait_until(lambda: set(replicas) & set(self.masters()), 60, "an election").pop()

    def move_slots(self, slots: Sequence[int], target: Server) -> None:
        """The classic migration, as `redis-cli --cluster reshard` does it."""
        owners, masters, target_id = self.slot_owners(), self.masters(), self.node_id(target)
        for slot in slots:
            source = owners[slot]
            assert source, f"no master has slot {slot}"
            if source is target:
                continue
            target.admin.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", self.node_id(source))
            source.admin.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
            while keys := source.admin.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100):
                source.admin.migrate(LOOPBACK, target.port, keys, 0, 30_000, auth=self._password)
            for node in dict.fromkeys([target, source, *masters]):
                try:
                    node.admin.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
                except redis.ResponseError:
                    if node.is_master():  # a master that loses its last slot turns into a replica
                        raise

    def wait_settled(self, timeout: float = 60) -> None:
        """Wait until the running nodes serve clients, know one another and agree on roles and slots."""

        def settled() -> bool:
            views = set()
            for node in self._running():
                if node.admin.execute_command("CLUSTER INFO")["cluster_state"] != "ok":
                    return False
                members = node.admin.execute_command("CLUSTER NODES").values()
                roles = frozenset((member["node_id"], member["master_id"]) for member in members)
                views.add((roles, tuple(self._layout(node))))
            return len(views) == 1

        wait_until(settled, timeout, "the Cluster to settle")

    def _running(self) -> list[Server]:
        return [node for node in self.nodes if node.running]

    def _layout(self, node: Server) -> list[tuple[int, int, int, bytes]]:
        ranges = node.admin.execute_command("CLUSTER", "SLOTS")
        return sorted((first, last, master[1], master[2]) for first, last, master, *_ in ranges)

    def _launch(self) -> Server:
        bus_port = self._host.port()
        # Until a master has streamed something, its replicas are left out of CLUSTER SLOTS.
        args = [*_CLUSTER, "--cluster-port", bus_port, "--repl-ping-replica-period", 1, *self._args]
        node = Server(self._host, args, self._binary, self._password)
        self._bus_ports[node] = bus_port
        node.start(wait=False)
        return node

    def _meet(self, node: Server) -> None:
        for other in self._running():
            node.admin.execute_command("CLUSTER MEET", LOOPBACK, other.port, self._bus_ports[other])
        self.nodes.append(node)

    def _replicate(self, node: Server, master: Server) -> None:
        wait_until(
            lambda: node.admin.execute_command("CLUSTER REPLICATE", self.node_id(master)),
            what=f"{node} to learn of {master}",
            ignore=(redis.ResponseError,),
        )
        node.wait_following(master)
