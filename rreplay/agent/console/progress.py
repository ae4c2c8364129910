"""How far behind each site is, in seconds and in bytes, worked out from the rings and everyone's reports."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from rreplay.agent.context import Context, wall_us
from rreplay.backlog import Backlog, BacklogReader
from rreplay.core.frames import Origin, Position, site_of
from rreplay.core.sites.reports import Report

_REMEMBERED_FRAMES = 4096
_SAMPLES = 10  # a rate is the mean over this many ticks


def site_positions(reports: Iterable[Report]) -> dict[str, Position]:
    """What every shard of each site has applied."""
    positions: dict[str, Position] = {}
    for report in reports:
        so_far = positions.get(report.site, report.applied)
        positions[report.site] = {o: min(seq, report.applied.get(o, 0)) for o, seq in so_far.items()}
    return positions


def ring_rows(rings: Backlog | BacklogReader, positions: Mapping[str, Position]) -> list[dict[str, Any]]:
    return [
        {
            "origin": origin,
            "bytes": info.bytes,
            "write_offset": info.write_offset,
            "first": info.first,
            "last": info.last,
            "oldest_timestamp_us": info.oldest_timestamp,
            "offsets": {
                site: rings.offset_after(origin, position.get(origin, 0))
                for site, position in sorted(positions.items())
                if site != site_of(origin)
            },
            "bytes_per_second": None,
            "time_left_s": None,
        }
        for origin, info in sorted(rings.describe().items())
    ]


class _Trend:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, Mapping[Any, int]]] = deque(maxlen=_SAMPLES + 1)

    def add(self, values: Mapping[Any, int]) -> None:
        self._samples.append((time.monotonic(), values))

    def per_second(self, name: Any) -> float:
        samples = [(moment, values[name]) for moment, values in self._samples if name in values]
        if len(samples) < 2:
            return 0.0
        (start, first), (end, last) = samples[0], samples[-1]
        return (last - first) / (end - start)


class Progress:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written, self._backlogs, self.counts = _Trend(), _Trend(), _Trend()
        self._absent_since: dict[str, float] = {}
        context.mesh.on_change.append(self._note_absences)
        self._timestamps: OrderedDict[tuple[Origin, int], int] = OrderedDict()

    def tick(self) -> None:
        backlog, mesh, site = self._context.backlog, self._context.mesh, self._context.config.site
        positions = self.positions()
        self._written.add({origin: self._write_offset(origin) for origin in backlog.origins()})
        # While a link is down the backlog only grows, which says nothing of how fast it will drain.
        pairs = [pair for pair in self._pairs() if site in pair and all(map(mesh.reachable, pair))]
        self._backlogs.add({pair: self._pending_bytes(pair[0], positions[pair[1]]) for pair in pairs})
        self.counts.add(dict(self._context.counts))
        self._note_absences()

    def _note_absences(self) -> None:
        mesh, now = self._context.mesh, time.monotonic()
        self._absent_since = {
            s: self._absent_since.get(s, now) for s in mesh.sites() if not mesh.reachable(s)
        }

    def positions(self) -> dict[str, Position]:
        mesh = self._context.mesh
        reported = site_positions(mesh.reports().values())
        return {site: reported.get(site, {}) for site in mesh.sites()}

    def unreachable_s(self, site: str) -> float:
        now = time.monotonic()
        return 0.0 if self._context.mesh.reachable(site) else now - self._absent_since.get(site, now)

    def rings(self) -> list[dict[str, Any]]:
        backlog, topology = self._context.backlog, self._context.mesh.topology
        rows = ring_rows(backlog, self.positions())
        capacity = backlog.ring_size
        rates = {row["origin"]: self._written.per_second(row["origin"]) for row in rows}
        for row in rows:
            source, rate = site_of(row["origin"]), rates[row["origin"]]
            row["offsets"] = {s: o for s, o in row["offsets"].items() if topology.leads_to(source, s)}
            row["bytes_per_second"] = rate
            if rate > 0:
                if backlog.disk_budget is not None:  # the oldest segments go first, so rings share it by rate
                    capacity = min(backlog.ring_size, int(backlog.disk_budget * rate / sum(rates.values())))
                needed = row["write_offset"] - min(row["offsets"].values(), default=row["write_offset"])
                row["time_left_s"] = max(0, capacity - needed) / rate
        return rows

    def flows(self) -> list[dict[str, Any]]:
        """For each pair of sites that writes travel between: what the second has yet to apply of the first's.

        An unreachable site may have writes that nobody has heard of, so its lag is at least its absence.
        """
        positions, backlog = self.positions(), self._context.backlog
        flows = []
        for pair in self._pairs():
            source, target = pair
            written = {o: backlog.last(o) for o in backlog.origins() if site_of(o) == source}
            absence_s = max(map(self.unreachable_s, pair))
            pending, drain = self._pending_bytes(source, positions[target]), -self._backlogs.per_second(pair)
            flows.append(
                {
                    "from": source,
                    "to": target,
                    "lag_s": max(absence_s, self.age_s(positions[target], written)),
                    "pending_bytes": pending,
                    "caught_up_in_s": pending / drain if pending and drain > 0 else None,
                }
            )
        return flows

    def _pairs(self) -> list[tuple[str, str]]:
        topology = self._context.mesh.topology
        sites = sorted(topology.sites)
        return [(a, b) for a in sites for b in sites if a != b and topology.leads_to(a, b)]

    def _write_offset(self, origin: Origin) -> int:
        return self._context.backlog.offset_after(origin, self._context.backlog.last(origin))

    def _pending_bytes(self, source: str, position: Position) -> int:
        backlog = self._context.backlog
        origins = (origin for origin in backlog.origins() if site_of(origin) == source)
        return sum(self._write_offset(o) - backlog.offset_after(o, position.get(o, 0)) for o in origins)

    def age_s(self, after: Position, until: Position) -> float:
        """Of the oldest frame between two positions."""
        backlog = self._context.backlog
        now_us = oldest_us = wall_us() + self._context.clock.lead_us
        for origin, last in until.items():
            if (seq := after.get(origin, 0)) >= last:
                continue
            # Remembered, since a frame can be large, and a ring can overwrite it while a site waits for it.
            timestamp = self._timestamps.pop((origin, seq), None)
            if timestamp is None and (frame := backlog.get(origin, max(seq + 1, backlog.first(origin)))):
                timestamp = frame.timestamp
            if timestamp is not None:
                self._timestamps[origin, seq] = timestamp
                oldest_us = min(oldest_us, timestamp)
        while len(self._timestamps) > _REMEMBERED_FRAMES:
            self._timestamps.popitem(last=False)
        return (now_us - oldest_us) / 1e6
