"""The mesh of agents: links, gossip, the relay of frames, and calls."""

from rreplay.link.calls import CallError
from rreplay.link.mesh import Mesh

__all__ = ["CallError", "Mesh"]
