"""Workloads, each with the promise that it checks."""

import itertools
from collections import Counter, deque

import fakeredis

from tests.random_commands import TEMPLATES, RandomCommands

FAR_MS = 10**9


def every_command_converges(world):
    choose = world.random
    families = choose.sample(sorted(TEMPLATES), choose.choice([1, 1, 2, len(TEMPLATES)]))
    commands = RandomCommands(choose, families, choose.choice([1, 2]))
    world.mortal = [(db, key.encode()) for db in (0, 1) for key in commands.keys]
    world.blind = choose.random() < 0.25

    def write(site):
        db, command = commands.next(site.now_ms, 200)
        site.client(*command, db=db)

    world.run(write)
    world.now_us += 10_000_000
    world.settle()
    world.contents()


def latest_wins_and_counters_add(world):
    choose = world.random
    kinds = [
        lambda f, n: ("SET", "string", n),
        lambda f, n: ("INCRBY", "string", n),
        lambda f, n: ("INCR", "counter"),
        lambda f, n: ("HSET", "hash", f, n, choose.choice("abc"), n),
        lambda f, n: ("HINCRBY", "hash", f, n),
        lambda f, n: ("HDEL", "hash", f),
        lambda f, n: ("SADD", "set", f),
        lambda f, n: ("SREM", "set", f),
        lambda f, n: ("ZADD", "zset", n, f),
        lambda f, n: ("ZINCRBY", "zset", n, f),
        lambda f, n: ("ZREM", "zset", f),
        lambda f, n: ("DEL", choose.choice(["string", "hash", "set", "zset"])),
    ]
    start = choose.randrange(len(kinds))
    kinds = kinds[start : start + choose.choice([2, 4, 12])] + kinds[-1:] * choose.randrange(2)
    counted = Counter()

    def write(site):
        command = choose.choice(kinds)(choose.choice("abc"), choose.randrange(1, 1000))
        site.client(*command)
        counted[command[1]] += 1

    world.run(write)
    world.contents()
    expected, found = fakeredis.FakeRedis(server=fakeredis.FakeServer()), world.sites[0].redis.server.client()
    for _, command in world.writes():
        if not command[0].startswith(b"@"):
            expected.execute_command(command[0].decode(), *command[1:])

    def values(redis):
        scores = [tuple(pair) for pair in redis.zrange("zset", 0, -1, withscores=True)]
        return redis.get("string"), redis.hgetall("hash"), set(redis.smembers("set")), scores

    assert values(found) == values(expected), "not the timestamp-order value"
    assert int(found.get("counter") or 0) == counted["counter"], "an increment was lost or doubled"
    assert not world.counts["mismatch"], "only the digest check made the sites agree"


def queues_lose_nothing(world):
    choose = world.random
    consumers = choose.sample(world.sites, choose.choice([1, 1, 2]))
    producers = choose.sample(world.sites, choose.randint(1, len(world.sites)))
    style = choose.choice(["fifo", "fifo", "ends", "counts", "move", "zset"])
    unique = style == "zset" or choose.random() < 0.8
    pop_rate, pushed, delivered = choose.choice([0.2, 0.5, 0.7]), Counter(), {s: Counter() for s in consumers}
    taken = []
    if style == "zset" and choose.random() < 0.5:  # the key has just been a list
        consumers[0].client("RPUSH", "jobs", "old")
        consumers[0].client("LPOP", "jobs")
        world.settle(pause_us=100, until_stable=False)
    if style != "zset" and choose.random() < 0.3:
        pushed.update(
            backlog := [b"old %d" % (n if unique else n % 3) for n in range(choose.choice([200, 3000]))]
        )
        world.sites[0].client("RPUSH", "jobs", *backlog)
        world.settle()

    def push(site):
        job = b"%d" % (pushed.total() if unique else choose.randrange(3))
        pushed[job] += 1
        if style == "zset":
            site.client("ZADD", "jobs", choose.randrange(100), job)
        else:
            site.client(choose.choice(["LPUSH", "RPUSH"]) if style == "ends" else "RPUSH", "jobs", job)

    def pop(site):
        if style == "zset":
            jobs = site.client("ZPOPMIN", "jobs")[:1]
        elif style == "counts":
            jobs = site.client("LPOP", "jobs", choose.randint(1, 4)) or []
        elif style != "move":
            jobs = [site.client(choose.choice(["LPOP", "RPOP"]) if style == "ends" else "LPOP", "jobs")]
        elif taken and choose.random() < 0.5:
            site, job = taken.pop(0)
            jobs = [job] if site.client("LREM", "running", 1, job) else []
        else:
            job, jobs = site.client("LMOVE", "jobs", "running", "LEFT", "RIGHT"), []
            taken.extend([(site, job)] if job else [])
        delivered[site].update(filter(None, jobs))

    world.run(
        lambda _: (
            pop(choose.choice(consumers)) if choose.random() < pop_rate else push(choose.choice(producers))
        )
    )
    world.contents()
    call = world.sites[0].redis.call
    left = Counter(
        call("ZRANGE" if style == "zset" else "LRANGE", "jobs", 0, -1) + call("LRANGE", "running", 0, -1)
    )
    assert not pushed - sum(delivered.values(), left), "a job was lost"
    if len(consumers) == 1 or style != "move":
        assert not any((got + left) - pushed for got in delivered.values()), (
            "a job was delivered twice at a site"
        )
    if style in ("fifo", "counts") and len(consumers) == len(producers) == 1 and not world.crash_rate:
        assert not world.counts["census"], "one producer and one consumer needed a census"


def jobs_outlast_repairs_and_purges(world):
    """Consumers take turns. Or there is one, while other sites ship their copy or delete the queue."""
    choose = world.random
    mode, zset = choose.choice(["turns", "turns", "repair", "purge"]), choose.random() < 0.25
    consumer, delivered, pushed = choose.choice(world.sites), Counter(), []
    add = ("ZADD", "jobs", 1) if zset else ("RPUSH", "jobs")

    def push(site):
        pushed.append(b"%04d" % len(pushed))
        site.client(*add, pushed[-1])

    for _ in range(choose.choice([0, 20])):
        push(consumer)
    world.settle()

    def write(site):
        nonlocal consumer
        roll = choose.random()
        if roll < 0.3:
            push(choose.choice([site, consumer]))
        elif roll < 0.8:
            jobs = consumer.client("ZPOPMIN", "jobs")[:1] if zset else [consumer.client("LPOP", "jobs")]
            delivered.update((consumer, job) for job in jobs if job)
        elif mode == "turns":
            consumer = site
        elif mode == "repair" and site.idle:
            site.merger.ledger.snapshot(0, [b"jobs"])
        elif mode == "purge" and roll < 0.85:
            site.client("DEL", "jobs")

    for _ in range(3):
        world.run(write)
    world.contents()
    left = world.sites[0].redis.call("ZRANGE" if zset else "LRANGE", "jobs", 0, -1)
    if mode != "purge":
        assert set(pushed) == {job for _, job in delivered} | set(left), "a job was lost"
    delivered.update((consumer, job) for job in left)
    assert max(delivered.values(), default=1) == 1, f"a job was delivered twice at a site ({mode})"


def moved_jobs_outlast_earlier_purges(world):
    """One site pushes, moves and finishes jobs, while others delete a list or ship their copy of it."""
    choose = world.random
    worker, mode = choose.choice(world.sites), choose.choice(["jobs", "running", "repair"])
    others = [site for site in world.sites if site is not worker]
    numbers, taken, done, moved = itertools.count(), [], Counter(), Counter()
    worker.client("RPUSH", "jobs", *(b"%04d" % next(numbers) for _ in range(10)))
    worker.client("RPUSH", "running", "stale")
    world.settle()

    def write(site):
        roll = choose.random()
        if roll < 0.3:
            worker.client("RPUSH", "jobs", b"%04d" % next(numbers))
        elif roll < 0.65:
            job = worker.client("LMOVE", "jobs", "running", "LEFT", "RIGHT")
            moved.update([job] if job else [])
            taken.append(job)
        elif roll < 0.85:
            job = worker.client("LPOP", "running")
            done.update([job] if job else [])
        elif mode != "repair":
            choose.choice(others).client("DEL", mode)
        elif site.idle:
            site.merger.ledger.snapshot(0, [choose.choice([b"jobs", b"running"])])

    world.run(write)
    world.contents()
    waiting, running = (Counter(worker.client("LRANGE", key, 0, -1)) for key in ("jobs", "running"))
    assert max((moved + waiting).values(), default=1) == 1, f"a job was moved twice ({mode})"
    assert max((done + running).values(), default=1) == 1, f"a job was finished twice ({mode})"
    writes = [command[0] for _, command in world.writes() if command[1] == b"running"]
    purged = max((at for at, name in enumerate(writes) if name in (b"del", b"@gone")), default=0)
    later = set(list(filter(None, taken))[writes[:purged].count(b"@give") :])
    assert later <= {*done, *running}, f"a moved job was lost ({mode})"


def latest_replacement_wins(world):
    choose = world.random
    slots, pushes, unique = 4, choose.choice([[], [], ["RPUSH"]]), choose.random() < 0.5
    world.sites[0].client("RPUSH", "slots", *[0] * slots)
    world.settle()
    numbers, pushed = itertools.count(1), []

    def write(site):
        if pushes and choose.random() < 0.2:
            pushed.append(b"pushed %d" % next(numbers))
            site.client("RPUSH", "slots", pushed[-1])
        else:
            index = choose.randrange(0 if pushes else -slots, slots)
            site.client("LSET", "slots", index, next(numbers) if unique else choose.randrange(2))

    world.run(write)
    world.contents()
    expected, found = [b"0"] * slots, world.sites[0].client("LRANGE", "slots", 0, -1)
    for _, command in world.writes():
        if command[0] == b"@ltake":
            expected[int(command[2][2])] = command[2][3]
    assert len(found) == slots + len(pushed), f"the list has another length {pushes}"
    assert found[:slots] == expected, f"not the latest elements {pushes}"
    assert sorted(found[slots:]) == sorted(pushed), "a pushed element was lost"


def caps_hold_beside_a_busy_group(world):
    choose = world.random
    producer, reader = choose.sample(world.sites, 2)
    producer.client("XGROUP", "CREATE", "events", "g", 0, "MKSTREAM")
    world.settle()
    numbers, by_id = itertools.count(1), choose.random() < 0.3

    def add():
        n = next(numbers)
        producer.client("XADD", "events", *(("MINID", max(0, n - 4)) if by_id else ("MAXLEN", 5)), n, "n", n)
        return n

    def write(_):
        if choose.random() < 0.5:
            add()
        else:
            reader.client("XREADGROUP", "GROUP", "g", "c", "COUNT", 2, "STREAMS", "events", ">")

    world.run(write)
    last = add()
    reader.client("XREADGROUP", "GROUP", "g", "c", "STREAMS", "events", ">")
    world.settle()
    world.contents()
    left = [int(fields[1]) for _, fields in reader.client("XRANGE", "events", "-", "+")]
    assert left[-5:] == list(range(1, last + 1))[-5:], "an entry within the cap was trimmed"
    assert len(left) <= 5, "the stream is over its cap"


def every_group_gets_every_entry(world):
    choose = world.random
    readers = {"g": choose.choice(world.sites)} | (
        {"h": choose.choice(world.sites)} if choose.random() < 0.3 else {}
    )
    added, delivered = [], {group: Counter() for group in readers}
    for group in readers:
        world.sites[0].client("XGROUP", "CREATE", "events", group, 0, "MKSTREAM")
    world.settle()

    def read(group, count):
        site = readers[group]
        for _, entries in (
            site.client("XREADGROUP", "GROUP", group, "c", "COUNT", count, "STREAMS", "events", ">") or []
        ):
            delivered[group].update(fields[1] for _, fields in entries)
            site.client("XACK", "events", group, *(entry_id for entry_id, _ in entries))

    def write(site):
        if choose.random() < 0.3:
            read(choose.choice(sorted(readers)), 3)
        elif isinstance(site.client("XADD", "events", f"{site.now_ms // 20}-*", "n", len(added)), bytes):
            added.append(b"%d" % len(added))

    world.run(write)
    world.contents()
    entries = world.sites[0].redis.call("XRANGE", "events", "-", "+")
    assert Counter(fields[1] for _, fields in entries) == Counter(added), "an entry was lost or doubled"
    for group in readers:
        read(group, 10**6)
        assert set(delivered[group]) == set(added), "a group missed an entry"
    if len(readers) == 1:
        world.sites[0].counts.update(entries=len(added), deliveries=delivered["g"].total())


def expiry_is_safe(world):
    choose = world.random
    mode, life_ms = choose.choice(["counter", "session", "unrenewed"]), choose.choice([30, 100, 400])
    first = world.sites[0]
    first.client("HSET", "key", "n" if mode == "counter" else "old", 1)
    world.settle(pause_us=100)
    first.client("PEXPIREAT", "key", first.now_ms + 50 + choose.randrange(400))
    world.settle(pause_us=100)
    world.mortal, world.blind = [(0, b"key")], choose.random() < 0.25
    unfinished, kept, reborn = [], {}, set()

    def write(site):
        field = b"%d" % world.now_us
        if unfinished and choose.random() < 0.7:
            site = unfinished.pop(0)
            site.client("PEXPIREAT", "key", site.now_ms + life_ms)
        elif mode == "counter":
            unfinished.extend([site] if site.client("HINCRBY", "key", "n", 1) == 1 else [])
        elif mode == "unrenewed" or choose.random() < 0.6:
            site.client("HSET", "key", field, 1)
            reborn.update([field] if site.client("PEXPIRETIME", "key") == -1 else [])
        elif choose.random() < 0.7:
            site.client("PEXPIREAT", "key", site.now_ms + life_ms)
        elif site.client("PEXPIREAT", "key", deadline := site.now_ms + FAR_MS):
            kept[b"%d" % deadline] = set(site.client("HKEYS", "key"))

    world.run(write)
    for site in unfinished:
        site.client("PEXPIREAT", "key", site.now_ms + life_ms)
    for _ in range(2):
        world.now_us += 5_000_000
        world.settle()
    world.contents()
    fields = set(first.client("HKEYS", "key"))
    if mode == "counter":
        assert not fields, "a counter has no deadline"
    elif mode == "unrenewed" and not world.unsure:
        assert not fields - reborn, "a key that nobody renewed did not expire"
        assert not reborn - fields, "a new key was destroyed"
    elif renewals := [command[2] for _, command in world.writes() if command[0] == b"@expire"]:
        assert not kept.get(renewals[-1], set()) - fields, "a renewed key was truncated"


def busy_windows_end(world):
    """Every site counts all the time, over links that are slower than a window is long."""
    choose = world.random
    life_ms, lag = choose.choice([10, 30, 100]), choose.choice([3, 8, 12])
    keys = [b"hits:%d" % n for n in range(4)]
    world.mortal, floats = [(0, key) for key in keys], keys[2:]
    stops, sent = {key: choose.randrange(30, 80) for key in keys}, deque(maxlen=lag)
    pace = {site: choose.choice([0.3, 0.8, 1]) for site in world.sites}
    for round_number in range(90):
        world.now_us += choose.randrange(1000, 15_000)
        for site in world.sites:
            for _ in range(3):
                if choose.random() < pace[site]:
                    site.step()
                if choose.random() < 0.6:
                    site.expire()
                    for key in (key for key in keys if round_number < stops[key]):
                        count = ("INCRBYFLOAT", key, 1) if key in floats else ("INCR", key)
                        if int(site.call(0, *count)) == 1:
                            site.call(0, "PEXPIREAT", key, site.now_ms + life_ms)
            if choose.random() < 0.3:
                site.report()
        sent.append({site: site.rings.last(site.origin) for site in world.sites})
        for source, target in itertools.permutations(world.sites, 2):
            world.carry(source, target, max(0, sent[0][source] - target.rings.last(source.origin)))
    for _ in range(2):
        world.settle()
        world.now_us += 5_000_000
    world.settle()
    assert not world.contents(), f"a counter has no deadline: {world.contents()}"


SCENARIOS = [
    latest_wins_and_counters_add,
    queues_lose_nothing,
    jobs_outlast_repairs_and_purges,
    moved_jobs_outlast_earlier_purges,
    latest_replacement_wins,
    caps_hold_beside_a_busy_group,
    every_group_gets_every_entry,
    expiry_is_safe,
    busy_windows_end,
    every_command_converges,
]
