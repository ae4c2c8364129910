"""Which shard a Cluster master serves. Its own key says so, wherever in the master's slots that lies."""

from typing import NamedTuple

from rreplay.core.frames import SlotRanges
from rreplay.core.seals import KEY_PREFIX, Seal, decode_seal, own_key
from rreplay.core.slots import slot_tags, slots_in
from rreplay.store import script
from rreplay.store.connection import Connection

NODE_FACT = "node"
MAIN_KEY = own_key(b"main")
"""The own key outside a Cluster."""


class OwnKeys(NamedTuple):
    own: bytes | None
    seals: dict[bytes, Seal]  # every own key here, including those that came with a migrated slot

    def free(self, slots: SlotRanges) -> bytes | None:
        """A place for a new one. Tools move the lowest slots first, so the highest stays longest."""
        keys = (own_key(slot_tags()[slot]) for slot in reversed(slots_in(slots)))
        return next((key for key in keys if key not in self.seals), None)


async def find_own_keys(connection: Connection, slots: SlotRanges, masters: set[str]) -> OwnKeys:
    """A key that another of the `masters` wrote has migrated here, and is never this shard's."""
    tags = b"".join(map(slot_tags().__getitem__, slots_in(slots)))
    found = await connection.call("EVAL", script.FIND.source, 0, KEY_PREFIX, tags)
    seals = {key: decode_seal(seal) for key, seal in found}
    node_id = (await connection.call("CLUSTER", "MYID")).decode()
    info = await connection.info("replication")

    def rank(key: bytes) -> tuple[bool, int]:
        seal = seals[key]
        in_stream = seal.checkpoint.replication_id in (info["master_replid"], info["master_replid2"])
        return in_stream or seal.facts.get(NODE_FACT) == node_id, seal.timestamp

    ours = [key for key in seals if rank(key)[0] or seals[key].facts.get(NODE_FACT) not in masters]
    return OwnKeys(max(ours, key=rank, default=None), seals)
