"""Each workload makes operations for any site, and holds their history against one promise.

`check` gets its operations that Redis did not refuse, and the data that all sites agree on.
"""

import itertools
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.soak.history import Fate, Op

TAGS = [b"{%d}" % number for number in range(24)]  # few slots, so that a move of one meets many writes
SESSION_S = 1.5


@dataclass
class Outcome:
    contents: dict  # `Entry` by key
    skew_s: float = 0  # how far the agents' clocks may be apart
    synced: frozenset = frozenset()  # sites that ran a full sync, which works key by key
    conflicts: tuple = ()  # the records of every agent's conflict log

    def value(self, key, field=b"", absent=None):
        if key not in self.contents:
            return absent
        kind, value, _ = self.contents[key]
        if field:
            return (b"1" if field in value else absent) if kind == "set" else value.get(field, absent)
        return value


def _by(ops, key):
    groups = defaultdict(list)
    for op in ops:
        groups[key(op)].append(op)
    return groups.items()


def _once_each(ops, counts):
    for op in ops:
        count = counts.pop(op.value, 0)
        if count > 1:
            yield f"took effect {count} times: {op}"
        elif not count and op.fate is Fate.KEPT:
            yield f"lost: {op}"
    if counts := +counts:
        yield f"nobody wrote {list(counts)[:5]} to {ops[0].key} {ops[0].field}"


class Workload:
    weight = 1

    def __init__(self, round_, sites):
        self.name = b"%d:%s:" % (round_, type(self).__name__.lower().encode())
        self.sites, self.numbers, self.lock = sites, itertools.count(1), threading.Lock()

    def key(self, number, suffix=b""):
        return TAGS[number % len(TAGS)] + self.name + b"%d" % number + suffix

    def owns(self, key):
        return b"}" + self.name in key

    def written(self, op):
        return (op.key,)

    def check_log(self, ops, outcome):
        return ()


class Counters(Workload):
    """Each increment adds another power of four, so a total's digits say how often each one counted."""

    _DIGITS = 24  # a score holds 53 bits

    def __init__(self, *args):
        super().__init__(*args)
        self._open = [[next(self.numbers), 0] for _ in range(9)]

    def next(self, site, chance):
        with self.lock:
            cell = chance.choice(self._open)
            number, digit = cell
            cell[:] = [number, digit + 1] if digit + 1 < self._DIGITS else [next(self.numbers), 0]
        amount, field = 4**digit, b"%d" % number
        if number % 3 == 0:
            return Op(site, "add", key := self.key(number), b"", digit), [("INCRBY", key, amount)]
        key = self.key(number % 6)
        command = (
            ("HINCRBY", key + b"h", field, amount)
            if number % 3 == 1
            else ("ZINCRBY", key + b"z", amount, field)
        )
        return Op(site, "add", command[1], field, digit), [command]

    def check(self, ops, outcome):
        for (key, field), adds in _by(ops, lambda op: (op.key, op.field)):
            total = int(outcome.value(key, field, 0))
            yield from _once_each(adds, Counter({digit: total >> 2 * digit & 3 for digit in range(32)}))


class Registers(Workload):
    """Strings, fields and members, written and deleted at every site."""

    def next(self, site, chance):
        value, deleting = b"%d" % next(self.numbers), chance.random() < 0.3
        key, field = self.key(chance.randrange(6), kind := chance.choice([b"k", b"h", b"s"])), b""
        if kind == b"k":
            key += b"%d" % chance.randrange(5)
            command = ("GETDEL", key) if deleting else ("SET", key, value, "GET")
        else:
            field = b"%d" % chance.randrange(5)
            if kind == b"h":
                command = ("HDEL", key, field) if deleting else ("HSET", key, field, value)
            else:
                command, value = ("SREM" if deleting else "SADD", key, field), b"1"
        return Op(site, command[0], key, field, None if deleting else value), [command]

    def check(self, ops, outcome):
        writes = [op for op in ops if op.reply not in (0, None) or op.action in ("SET", "HSET")]
        for (key, field), rivals in _by(writes, lambda op: (op.key, op.field)):
            final, kept = outcome.value(key, field), list(filter(self._must_count, rivals))
            beaten = {
                op: next((later for later in kept if self._follows(later, op, outcome.skew_s)), None)
                for op in rivals
                if op.value == final
            }
            if (kept or final is not None) and all(beaten.values()):
                last = max(beaten, key=lambda op: op.start, default=None)
                later = beaten.get(last) or kept[-1:]
                yield f"{key} {field} ends as {final}, from {last}, though later came {later}"

    def check_log(self, ops, outcome):
        for key, history in _by((op for op in ops if not op.field), lambda op: op.key):
            yield from self._silent_losers(key, history, outcome)

    def _silent_losers(self, key, ops, outcome):
        """Each write to a string returns the value that it replaces, so any other that is gone has lost."""
        read = {op.reply for op in ops}
        known = read | {outcome.value(key)}
        for record in outcome.conflicts:
            if record.key == key:
                loser, winner = (_value_of(side) for side in (record.loser, record.winner))
                # A client that reads the loser, before it is mended, replaces the winner with it.
                known |= {loser, winner} if loser in read else {loser}
        # A mend can put back the value that a write replaced, until the agent hears of that write.
        for _, own in _by(ops, lambda op: op.site):
            known |= {op.value for op, following in itertools.pairwise(own) if op.reply == following.reply}
        silent = [op for op in ops if self._must_count(op) and op.value and op.value not in known]
        # A client of a Redis that is being refilled replaces a value without seeing it.
        blind = (op.fate is Fate.UNKNOWN or (op.reply is None and op.site in outcome.synced) for op in ops)
        if len(silent) > sum(blind):
            yield f"a write lost and is in no conflict log: {', '.join(map(str, silent))}"

    @staticmethod
    def _must_count(op):
        """Another site's write beats one that no agent could read, since nothing shows that it was made."""
        return op.fate is Fate.KEPT and not op.unread

    @staticmethod
    def _follows(later, op, skew_s):
        """True only where no timestamp that the agents may have given could say otherwise."""
        if later.action == op.action == "SET" and later.reply == op.value:
            return True
        if op.stream == later.stream:
            return later.offset > op.offset
        return later.start > op.stamped_by + skew_s


def _value_of(side):
    return side.words[2] if side and side.command == "set" and side.words else None


class Unions(Workload):
    """A set made from one in another slot, which a Cluster must refuse, log, and then fetch."""

    weight = 0.15

    def next(self, site, chance):
        number = next(self.numbers)
        key, member = self.key(number), b"%d" % number
        source = self.key(number + (site != "cluster"), b"from%d" % number)
        return Op(site, "union", key, source, member), [
            ("MULTI",),
            ("SADD", source, member),
            ("SUNIONSTORE", key, source),
            ("EXEC",),
        ]

    def written(self, op):
        return op.key, op.field

    def check(self, ops, outcome):
        for op in ops:
            pair = [outcome.value(key) for key in self.written(op)]
            if pair != [{op.value}] * 2 and (op.fate is Fate.KEPT or pair != [None, None]):
                yield f"a union left {pair}: {op}"

    def check_log(self, ops, outcome):
        refused = {record.key for record in outcome.conflicts if record.reason == "refused"}
        for op in ops:
            sent = outcome.value(op.key) and not op.unread and "cluster" not in {op.site, *outcome.synced}
            if sent and op.key not in refused:
                yield f"a refused write is in no conflict log: {op}"


class Sets(Workload):
    def next(self, site, chance):
        key, member = self.key(chance.randrange(4)), b"%d" % next(self.numbers)
        return Op(site, "add", key, value=member), [("SADD", key, member)]

    def check(self, ops, outcome):
        for key, adds in _by(ops, lambda op: op.key):
            yield from _once_each(adds, Counter(outcome.value(key, absent=())))


class Queues(Workload):
    """All sites push to every list. Each site has one that only it pops, and all pop the last."""

    def next(self, site, chance):
        shared = len(self.sites)
        if chance.random() < 0.45:
            key = self.key(chance.choice([self.sites.index(site)] * 3 + [shared]))
            return Op(site, "pop", key), [("LPOP", key)]
        key, job = self.key(chance.randrange(shared + 1)), b"%d" % next(self.numbers)
        return Op(site, "push", key, value=job), [("RPUSH", key, job)]

    def check(self, ops, outcome):
        for key, history in _by(ops, lambda op: op.key):
            pushes, pops = ([op for op in history if op.action == action] for action in ("push", "pop"))
            left = Counter(outcome.value(key, absent=()))
            taken = dict(
                _by([op for op in pops if op.fate is not Fate.UNKNOWN and op.reply], lambda op: op.reply)
            )
            unseen = sum(op.fate is Fate.UNKNOWN for op in pops)
            findings = list(_once_each(pushes, left | Counter(taken.keys())))
            lost = [finding for finding in findings if finding.startswith("lost")]
            yield from findings if len(lost) > unseen else (f for f in findings if f not in lost)
            one_consumer = len({op.site for op in pops}) == 1
            for job, takers in taken.items():
                # A master that lacks its forerunner's pop is a second consumer, with or without an agent.
                if max(Counter((op.site, op.dropped and op.stream) for op in takers).values()) > 1:
                    yield f"one site delivered a job twice: {', '.join(map(str, takers))}"
                elif left[job] and one_consumer and not all(op.dropped for op in takers):
                    yield f"a delivered job is back in its list: {takers[0]}"


class Streams(Workload):
    def next(self, site, chance):
        key, entry = self.key(chance.randrange(3)), b"%d" % next(self.numbers)
        return Op(site, "add", key, value=entry), [("XADD", key, "*", "n", entry)]

    def check(self, ops, outcome):
        for key, adds in _by(ops, lambda op: op.key):
            entries = outcome.value(key, absent={"entries": ()})["entries"]
            yield from _once_each(adds, Counter(fields[1] for _, fields in entries))


class Sessions(Workload):
    """Short-lived keys, of which any site renews some, often just as they expire."""

    def __init__(self, *args):
        super().__init__(*args)
        self._made = []

    def next(self, site, chance):
        with self.lock:
            due = self._made and time.time() > self._made[0][0] + SESSION_S * chance.uniform(0.7, 1)
            if due:
                key = self._made.pop(0)[1]
                return Op(site, "renew", key), [("PEXPIRE", key, 3_600_000)]
            key = self.key(next(self.numbers))
            if chance.random() < 0.7:
                self._made.append((time.time(), key))
        return Op(site, "open", key), [("SET", key, key, "PX", int(SESSION_S * 1000))]

    def check(self, ops, outcome):
        for key, history in _by(ops, lambda op: op.key):
            renewals = [op for op in history if op.action == "renew" and op.reply != 0]
            entry = outcome.contents.get(key)
            if entry and (not renewals or entry.value != key or entry.deadline is None):
                yield f"a session is {entry} after {', '.join(map(str, history))}"
            elif not entry and any(op.fate is Fate.KEPT for op in renewals):
                yield f"a renewed session is gone: {', '.join(map(str, history))}"


class Transactions(Workload):
    """Two new keys in one MULTI, read together at any site while they are on their way."""

    def __init__(self, *args):
        super().__init__(*args)
        self._newest = 0

    def next(self, site, chance):
        if chance.random() < 0.6:
            key = self.key(max(0, self._newest - chance.randrange(3)))
            return Op(site, "read", key), [("MGET", key, key + b"twin")]
        self._newest = number = next(self.numbers)
        key = self.key(number)
        return Op(site, "write", key, value=b"1"), [
            ("MULTI",),
            ("INCR", key),
            ("INCR", key + b"twin"),
            ("EXEC",),
        ]

    def written(self, op):
        return op.key, op.key + b"twin"

    def check(self, ops, outcome):
        copied = {op.key for op in ops if op.action == "write" and op.unread}
        for op in ops:
            if op.action == "write":
                pair = [outcome.value(key) for key in self.written(op)]
                if pair != [b"1", b"1"] and (op.fate is Fate.KEPT or pair != [None, None]):
                    yield f"a transaction left {pair}: {op}"
            elif op.fate is not Fate.UNKNOWN and op.reply[0] != op.reply[1]:
                if op.site in outcome.synced or op.key in copied:
                    continue
                yield f"half a transaction was visible: {op}"


WORKLOADS = [Counters, Registers, Unions, Sets, Queues, Streams, Sessions, Transactions]


def check(workloads, ops, outcome):
    ops = [op for op in ops if op.fate is not Fate.REFUSED]
    # A stated limit: where a recovery finds writes without a history, one value wins and the other is logged.
    yielded = {record.key for record in outcome.conflicts if record.reason == "recovery"}
    findings = []
    for workload in workloads:
        own = [op for op in ops if workload.owns(op.key)]
        written = {key for op in own for key in workload.written(op)}
        ghosts = [key for key in outcome.contents if workload.owns(key) and key not in written]
        forfeited = {op.key for op in own if op.unread and not yielded.isdisjoint(workload.written(op))}
        own = [op for op in own if op.key not in forfeited]
        found = [*workload.check(own, outcome), *workload.check_log(own, outcome)]
        found += [f"nobody wrote {key}" for key in ghosts]
        findings += [f"{type(workload).__name__}: {finding}" for finding in found]
    return findings
