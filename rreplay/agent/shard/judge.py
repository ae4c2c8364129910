"""Says why each lone DEL of a stretch happened."""

from rreplay.core.seals import Verdict
from rreplay.core.tailing.stretches import Stretch, judge_by_events
from rreplay.store.connection import Connection
from rreplay.store.events import Listener, enable_events

_NO_FIELD_DEADLINES = "-"


def _totals(info: dict[str, str]) -> str:
    """They compare within one replication id only: a replica counts none of its master's expiries."""
    fields = info.get("expired_subkeys") or info.get("expired_fields") or _NO_FIELD_DEADLINES
    return f"{info['master_replid']} {info['expired_keys']} {info['evicted_keys']} {fields}"


def _alike(stretch: Stretch, of_keys: Verdict, of_fields: Verdict) -> bytes:
    return bytes(of_keys if db >= 0 else of_fields for db, _ in stretch.each_lone_delete())


class Judge:
    """By keyspace events. Where those were missed, Redis's totals at least say whether anything at all
    expired or was evicted."""

    def __init__(self, connection: Connection, listener: Listener, totals_before: str) -> None:
        self.totals_before = self._totals_now = (
            totals_before  # read before any stretch that is yet to be judged
        )
        self.ships_evictions = True
        self._connection, self._listener = connection, listener

    async def tick(self, info: dict[str, str]) -> None:
        self.totals_before, self._totals_now = self._totals_now or _totals(info), _totals(info)
        self._listener.enabled = await enable_events(self._connection)

    async def verdicts(self, stretch: Stretch, heard: bool) -> bytes:
        events = await self._listener.until(stretch.seal.nonce) if heard else None
        if events is None:
            verdicts = _alike(stretch, *await self._blind_verdicts())
        elif not events:
            return bytes([Verdict.DELETED]) * stretch.unjudged
        elif events.are_expiries_of(stretch.each_lone_delete()):
            return bytes([Verdict.EXPIRED]) * stretch.unjudged
        else:
            verdicts = judge_by_events(stretch.lone_deletes(), events.counted())
        return self._shipped(verdicts)

    def _shipped(self, verdicts: bytes) -> bytes:
        evicted, local = bytes([Verdict.EVICTED]), bytes([Verdict.LOCAL])
        return verdicts if self.ships_evictions else verdicts.replace(evicted, local)

    def last_verdicts(self, stretch: Stretch) -> bytes:
        """Without asking Redis, which may be gone."""
        events = self._listener.unclaimed()
        if events is None:
            never = self._totals_now.endswith(_NO_FIELD_DEADLINES)
            return _alike(stretch, Verdict.UNSURE, Verdict.DELETED if never else Verdict.UNSURE)
        return self._shipped(judge_by_events(stretch.lone_deletes(), events))

    def close(self) -> None:
        self._listener.connection.close()

    async def _blind_verdicts(self) -> tuple[Verdict, Verdict]:
        """For keys, and for fields."""
        run, expired, evicted, fields = _totals(await self._connection.info("replication", "stats")).split()
        run_before, expired_before, evicted_before, fields_before = self.totals_before.split() or [""] * 4
        no_field_expired = fields == _NO_FIELD_DEADLINES or (run, fields) == (run_before, fields_before)
        of_fields = Verdict.DELETED if no_field_expired else Verdict.UNSURE
        if evicted != (evicted_before if run == run_before else "0"):
            return Verdict.EVICTED, of_fields
        return Verdict.DELETED if (run, expired) == (
            run_before,
            expired_before,
        ) else Verdict.UNSURE, of_fields
