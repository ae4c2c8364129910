"""The state of the mesh as plain data, for status and metrics."""

from typing import Any

from rreplay.config import Config
from rreplay.link.connection import Link, Peer
from rreplay.link.intake import Intake
from rreplay.link.knowledge import Knowledge
from rreplay.link.network import Network

_COUNTS = (
    "loops_dropped",
    "duplicates",
    "wrong_way",
    "gaps_requested",
    "gaps_accepted",
    "frames_mended",
    "corrupt_fetches",
    "disk_errors",
)


def mesh_stats(
    config: Config, network: Network, knowledge: Knowledge, intake: Intake, calls: int
) -> dict[str, Any]:
    topology = knowledge.topology
    peers = {}
    paused = {site for pair in knowledge.paused if config.site in pair for site in pair} - {config.site}
    for site in sorted((network.peers.keys() | paused) - knowledge.forgotten.keys()):
        links = [link for link in network.links.values() if link.site == site]
        peers[site] = _peer_stats(network.peers[site], links) | {
            "state": "up" if links else "paused" if site in paused else "down",
            "configured": site in config.peers,
            "reachable": site in topology.live_sites,
            "sends": topology.allows(config.site, site),
            "receives": topology.allows(site, config.site),
        }
    sites: dict[str, dict[str, Any]] = {
        site: {
            "reachable": site in topology.live_sites,
            "sends_to": list(topology.configured[site]),
            "agents": {},
        }
        for site in sorted(topology.sites)
    }
    for name, node in topology.nodes.items():
        live = name in topology.routes
        sites[node.site]["agents"][node.agent] = {
            "reachable": live,
            "read_only": node.read_only,
            "links": list(topology.neighbours[name]) if live else [],
        }
    return {
        "peers": peers,
        "topology": sites,
        "forgotten": sorted(knowledge.forgotten),
        "upstreams": intake.upstreams(),
        "rejected": dict(network.rejected),
        "calls": calls,
        "disk_error": intake.disk_error,
    } | {name: intake.counts[name] for name in _COUNTS}


def _peer_stats(peer: Peer, links: list[Link]) -> dict[str, Any]:
    measured = [link for link in links if link.round_trip_s is not None]
    nearest = min(measured, key=lambda link: link.round_trip_s or 0, default=None)
    return {
        "agents": sorted(link.agent for link in links),
        "version": min((link.version for link in links), default=None),
        "last_error": peer.last_error,
        "round_trip_s": nearest.round_trip_s if nearest else None,
        "clock_skew_s": nearest.clock_skew_s if nearest else None,
        "connects": peer.connects,
        "bytes_sent": peer.bytes_sent,
        "bytes_received": peer.bytes_received,
        "frames_sent": peer.frames_sent,
        "frames_received": peer.frames_received,
    }
