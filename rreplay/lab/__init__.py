"""Real servers and agents on loopback, for the demo, the tests and the benchmarks."""

from rreplay.lab.agents import Agent
from rreplay.lab.cluster import Cluster
from rreplay.lab.contents import Entry, differences, dump
from rreplay.lab.lab import Lab
from rreplay.lab.sentinel import Sentinel
from rreplay.lab.servers import Deployment, Server
from rreplay.lab.sites import Group, Site
from rreplay.lab.waiting import wait_until

__all__ = [
    "Agent",
    "Cluster",
    "Deployment",
    "Entry",
    "Group",
    "Lab",
    "Sentinel",
    "Server",
    "Site",
    "differences",
    "dump",
    "wait_until",
]
