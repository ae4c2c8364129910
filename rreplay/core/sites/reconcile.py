"""Each entry's state at each site, and its outcome, from what the sites say of an origin's log."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec

from rreplay.core.frames import Position, site_of
from rreplay.core.merging.refusals import Entry
from rreplay.core.sites.quorum import others_needed

State = Literal["applied", "retrying", "refused", "lacking", "unknown"]
Outcome = Literal["succeeded", "pending", "failed"]


class Failure(msgspec.Struct, array_like=True, frozen=True):
    entry: Entry
    final: bool
    audience: frozenset[str] | None


class Standing(msgspec.Struct, array_like=True):
    """A site has applied every entry up to `highest`, but for its failures."""

    highest: Position
    failures: list[Failure]

    @classmethod
    def of_all(cls, standings: Collection["Standing"]) -> "Standing":
        origins = {origin for standing in standings for origin in standing.highest}
        highest = {origin: min(s.highest.get(origin, 0) for s in standings) for origin in origins}
        return cls(highest, [failure for standing in standings for failure in standing.failures])


class Verdict(NamedTuple):
    entry: Entry
    states: dict[str, State]  # at the other sites that it is meant for
    outcome: Outcome

    def sites(self, *states: State) -> list[str]:
        return [site for site, state in self.states.items() if state in states]


def verdicts(
    standings: Mapping[str, Standing], readers: Mapping[str, Collection[str]], quorums: Mapping[str, int]
) -> Iterator[Verdict]:
    """For each entry that failed somewhere. `readers` and `quorums` are by the writing site."""
    failed: dict[Entry, dict[str, Failure]] = {}
    for site, standing in standings.items():
        for failure in standing.failures:
            failed.setdefault(failure.entry, {})[site] = failure
    for entry, failures in sorted(failed.items()):
        writer, audience = site_of(entry.origin), next(iter(failures.values())).audience
        others = frozenset(readers[writer] if audience is None else audience).union(failures) - {writer}
        states = {site: _state(entry, failures.get(site), standings.get(site)) for site in sorted(others)}
        needed, found = others_needed(quorums[writer], others, writer), list(states.values())
        outcome: Outcome = "pending"
        if found.count("applied") >= needed:
            outcome = "succeeded"
        elif len(found) - found.count("refused") < needed:
            outcome = "failed"
        yield Verdict(entry, states, outcome)


def _state(entry: Entry, failure: Failure | None, standing: Standing | None) -> State:
    if failure:
        return "refused" if failure.final else "retrying"
    if standing is None:
        return "unknown"
    return "applied" if standing.highest.get(entry.origin, 0) >= entry.seq else "lacking"


def undoable(found: Collection[Verdict], writers: Collection[str]) -> dict[str, list[Entry]]:
    """The failed entries, by the one of `writers` to undo them from.

    A site's copy takes back every entry of the key that it lacks, so all of those must have failed.
    """
    by_key: dict[bytes, list[Verdict]] = {}
    for verdict in found:
        by_key.setdefault(verdict.entry.key_id, []).append(verdict)
    plan: dict[str, list[Entry]] = {}
    for of_key in by_key.values():
        failed = [verdict for verdict in of_key if verdict.outcome == "failed"]
        for site in sorted(writers) if failed else ():
            lacked = [verdict for verdict in of_key if verdict.states.get(site, "applied") != "applied"]
            if lacked == failed and all(verdict.states[site] == "refused" for verdict in failed):
                plan.setdefault(site, []).extend(verdict.entry for verdict in failed)
                break
    return plan
