"""Rings of frames on disk, one for each origin."""

from rreplay.backlog.reader import BacklogReader, Entry
from rreplay.backlog.ring import RingInfo
from rreplay.backlog.rings import Backlog

__all__ = ["Backlog", "BacklogReader", "Entry", "RingInfo"]
