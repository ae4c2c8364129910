"""How far every worker of every site has got, from their reports."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from rreplay.core.frames import ALL_SLOTS, Position, site_of
from rreplay.core.sites.reports import Report
from rreplay.core.slots import slot_mask


class OneWay(NamedTuple):
    gets: Callable[[str, str], bool]  # whether the first site will get the frames here of the second
    senders: Collection[str]  # the sites whose frames come here
    now_us: Callable[[], int]  # later than every frame handled here


class Stability:
    """A frame is stable once every worker has handled it, and all that they sent before then is here."""

    def __init__(self, site: str, shard: str) -> None:
        self._own = site, shard
        self._usable: dict[tuple[str, str], Report] = {}
        self._waiting: dict[tuple[str, str], Report] = {}
        self._samples: dict[tuple[str, str], tuple[int, Position]] = {}
        self._passed: dict[tuple[str, str], Position] = {}
        self.held_by: str | None = None
        self.one_way: OneWay | None = None  # None while every site leads to every other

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
                position = self._position_of(worker, newest, applied, handled)
                for origin, seq in stable.items():
                    # A worker's later frames cover its own, however old its last usable report is.
                    if origin != newest.origin and (reached := position.get(origin, 0)) < seq:
                        stable[origin], self.held_by = reached, worker[0]
        every_slot = int.from_bytes(slot_mask(ALL_SLOTS))
        for site, slots in owned.items():
            if slots != every_slot:
                self.held_by = site
                return {}
        return stable

    def _position_of(
        self, worker: tuple[str, str], newest: Report, applied: Position, handled: Position
    ) -> Position:
        """How far this worker lets frames be stable."""
        one_way = self.one_way
        sends = one_way is None or worker[0] in one_way.senders
        report = self._report_of(worker, newest, applied) if sends else newest
        if report is None or one_way is None:
            return report.handled if report else {}
        # It will never handle some origins. For those, it is enough that it can write nothing earlier.
        passed = self._passed_by(worker, report, handled, one_way.now_us()) if sends else handled
        return {
            o: (report.handled if one_way.gets(worker[0], site_of(o)) else passed).get(o, 0) for o in handled
        }

    def _passed_by(self, worker: tuple[str, str], report: Report, handled: Position, now_us: int) -> Position:
        sampled_us, sample = self._samples.setdefault(worker, (now_us, dict(handled)))
        if report.clock_us >= sampled_us:
            self._passed[worker], self._samples[worker] = sample, (now_us, dict(handled))
        return self._passed.get(worker, {})

    def _report_of(self, worker: tuple[str, str], newest: Report, applied: Position) -> Report | None:
        # The newest is always ahead of a busy worker's frames, so one is kept until they catch up.
        # One of an ended epoch may name a frame that never left its agent.
        waiting = self._waiting.pop(worker, newest)
        for report in (waiting if waiting.origin == newest.origin else newest, newest):
            if report.seq > applied.get(report.origin, 0):
                self._waiting[worker] = report
                break
            self._usable[worker] = report
        return self._usable.get(worker)
