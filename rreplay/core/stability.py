"""How far every worker of every site has got, from their reports."""

from collections.abc import Collection, Mapping

from rreplay.core.frames import ALL_SLOTS, Position
from rreplay.core.reports import Report
from rreplay.core.slots import slot_mask


class Stability:
    """A frame is stable once every worker has handled it, and all that they sent before then is here."""

    def __init__(self, site: str, shard: str) -> None:
        self._own = site, shard
        self._usable: dict[tuple[str, str], Report] = {}
        self._waiting: dict[tuple[str, str], Report] = {}
        self.held_by: str | None = None

    def stable(
        self,
        reports: Mapping[tuple[str, str], Report],
        sites: Collection[str],
        applied: Position,
        handled: Position,
    ) -> Position:
        stable, self.held_by = dict(handled), None
        owned = dict.fromkeys(sites, 0)
        for worker, newest in reports.items():
            if worker[0] not in owned:
                continue
            owned[worker[0]] |= int.from_bytes(slot_mask(newest.slots))
            if worker != self._own:
                report = self._report_of(worker, newest, applied)
                for origin, seq in stable.items():
                    if (reached := report.handled.get(origin, 0) if report else 0) < seq:
                        stable[origin], self.held_by = reached, worker[0]
        every_slot = int.from_bytes(slot_mask(ALL_SLOTS))
        for site, slots in owned.items():
            if slots != every_slot:
                self.held_by = site
                return {}
        return stable

    def _report_of(self, worker: tuple[str, str], newest: Report, applied: Position) -> Report | None:
        # The newest is always ahead of a busy worker's frames, so one is kept until they catch up.
        for report in (self._waiting.pop(worker, newest), newest):
            if report.seq > applied.get(report.origin, 0):
                self._waiting[worker] = report
                break
            self._usable[worker] = report
        return self._usable.get(worker)
