"""Lists, sorted-set pops and streams lose nothing."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sites_kit import PATIENCE, calls, now_ms, partition, run, settled, wait_past

from rreplay.lab import wait_until

JOBS = 300


def at_once(group, write):
    together = threading.Barrier(len(group), timeout=PATIENCE)

    def produce(site):
        client = site.client()
        for n in range(JOBS):
            together.wait()
            write(client, f"{site}{n}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(produce, group))


def all_jobs(*sites):
    return [f"{site}{n}" for site in sites for n in range(JOBS)]


def by_site(jobs):
    return sorted(jobs, key=lambda job: job[0])


def bodies(stream):
    return [fields[1] for _, fields in stream["entries"]]


def consume_while_producing(group, write, take):
    """What one consumer got, once it has every job and the sites are quiet."""
    got = []

    def has_all():
        while jobs := take():
            got.extend(job.decode() for job in jobs)
        return set(got) >= set(all_jobs(*group))

    with ThreadPoolExecutor() as pool:
        producing = pool.submit(at_once, group, write)
        wait_until(has_all, 2 * PATIENCE, "every job")
        producing.result()
    settled(group)
    has_all()
    return got


def test_pushes_at_both_sites_are_all_there_once_in_each_sites_order(pair):
    at_once(pair, lambda client, job: client.rpush("jobs", job))
    assert by_site(settled(pair)["jobs"]) == all_jobs("a", "b")


def test_equal_elements_pushed_at_both_sites_all_count(pair):
    a, b = pair
    with partition(pair):
        run(a, "RPUSH jobs x x; LPUSH jobs x")
        run(b, "RPUSH jobs x; LPUSH jobs x x")
    assert settled(pair) == {"jobs": ["x"] * 6}


@pytest.mark.parametrize("pusher", ["a", "b"])
@pytest.mark.parametrize(
    "drain",
    ["LPOP jobs; LPOP jobs; LPOP jobs", "RPOP jobs 10", "LTRIM jobs 3 -1", "LMPOP 1 jobs LEFT COUNT 3"],
)
def test_late_pops_take_no_new_jobs(pair, drain, pusher):
    run(pair["a"], "RPUSH jobs 1 2 3")
    with partition(pair):
        for site in pair:
            run(site, drain)
        run(pair[pusher], "RPUSH jobs 4 5 1")
    assert settled(pair) == {"jobs": ["4", "5", "1"]}


def test_late_moves_take_no_new_jobs(pair):
    a, b = pair
    run(a, "RPUSH jobs 1 2")
    with partition(pair):
        for site in pair:
            run(site, f"LMOVE jobs busy:{site} LEFT RIGHT; LMOVE jobs busy:{site} LEFT RIGHT")
        run(b, "RPUSH jobs 3 4")
    assert settled(pair) == {"jobs": ["3", "4"], "busy:a": ["1", "2"], "busy:b": ["1", "2"]}


@pytest.mark.parametrize("drain", ["ZPOPMIN jobs 2", "ZREMRANGEBYRANK jobs 0 1", "ZREMRANGEBYSCORE jobs 0 9"])
def test_late_sorted_set_pops_take_no_new_members(pair, drain):
    a, b = pair
    run(a, "ZADD jobs 5 x 6 y")
    with partition(pair):
        run(b, f"{drain}; ZADD jobs 1 new 2 newer")
        run(a, drain)
    assert settled(pair) == {"jobs": {"new": 1, "newer": 2}}


@pytest.mark.parametrize("add", ["ZADD jobs NX 1 new 5 y", "ZADD jobs LT 1 new", "ZINCRBY jobs 1.0e0 new"])
def test_a_pop_takes_only_its_member_beside_an_addition_that_depends_on_the_score(pair, add):
    a, b = pair
    run(a, "ZADD jobs 5 x 6 y")
    with partition(pair):
        run(b, add)
        run(a, "ZPOPMIN jobs")
    assert settled(pair) == {"jobs": {"new": 1, "y": 6}}


def test_a_later_removal_beats_an_addition_that_depends_on_the_score(pair):
    a, b = pair
    run(a, "ZADD best 1 x 1 y")
    with partition(pair):
        run(a, "ZADD best GT 9 x 9 y")
        run(b, "ZREM best x; ZADD best GT 5 y")
    assert settled(pair) == {"best": {"y": 9}}


def test_one_consumer_gets_each_job_of_both_sites_once(pair):
    consumer = pair["b"].client()

    def take():
        return (consumer.brpop("jobs", 0.05) or [])[1:]

    got = consume_while_producing(pair, lambda client, job: client.lpush("jobs", job), take)
    assert by_site(got) == all_jobs("a", "b")
    assert settled(pair) == {}


def test_a_reliable_queue_delivers_each_job_once_and_ends_empty(pair):
    consumer = pair["b"].client()

    def take():
        job = consumer.blmove("jobs", "busy", 0.05)
        assert not job or consumer.lrem("busy", 1, job) == 1
        return [job] if job else []

    got = consume_while_producing(pair, lambda client, job: client.rpush("jobs", job), take)
    assert by_site(got) == all_jobs("a", "b")
    assert settled(pair) == {}


def test_one_consumer_gets_each_member_of_a_sorted_set_once(pair):
    consumer = pair["b"].client()

    def take():
        return [member for member, _ in consumer.zpopmin("jobs")]

    got = consume_while_producing(pair, lambda client, job: client.zadd("jobs", {job: -int(job[1:])}), take)
    assert Counter(got) == Counter(all_jobs("a", "b"))
    assert settled(pair) == {}


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_no_job_is_lost_or_repeated_while_agents_are_killed(lab, kind):
    group = lab.sites("a", "b", "c")
    run(group["a"], "XGROUP CREATE events workers $ MKSTREAM")
    group.wait_equal()
    consumer = group["b"].client()

    def write(client, job):
        client.rpush("jobs", job) if kind == "list" else client.xadd("events", {"job": job})
        if job in ("a60", "b120", "c180"):
            group[job[0]].agent.kill()
            group[job[0]].agent.start(wait=False)

    def take():
        if kind == "list":
            return consumer.lpop("jobs", 2) or []
        entries = dict(consumer.xreadgroup("workers", "w", {"events": ">"}, count=2)).get(b"events", [])
        return [fields[b"job"] for _, fields in entries]

    assert Counter(consume_while_producing(group, write, take)) == Counter(all_jobs("a", "b", "c"))


def test_a_capped_list_keeps_what_only_the_other_site_has_seen(pair):
    a, b = pair
    run(a, "LPUSH log 1 2 3")
    with partition(pair):
        run(b, "LPUSH log b")
        run(a, "LPUSH log a; LTRIM log 0 1")
    assert sorted(settled(pair)["log"]) == ["3", "a", "b"]


def test_entries_added_at_both_sites_all_survive(pair):
    at_once(pair, lambda client, job: client.xadd("events", {"job": job}))
    assert by_site(bodies(settled(pair)["events"])) == all_jobs("a", "b")


def test_entries_with_the_same_id_both_survive(pair):
    a, b = pair
    with partition(pair):
        run(a, "XADD events 5-0 job a")
        run(b, "XADD events 5-0 job b")
    assert sorted(bodies(settled(pair)["events"])) == ["a", "b"]


def test_a_group_gets_each_entry_of_both_sites_once(pair):
    run(pair["a"], "XGROUP CREATE events workers $ MKSTREAM")
    pair.wait_equal()
    consumer = pair["b"].client()

    def take():
        entries = dict(consumer.xreadgroup("workers", "w", {"events": ">"}, count=7)).get(b"events", [])
        assert not entries or consumer.xack("events", "workers", *dict(entries)) == len(entries)
        return [fields[b"job"] for _, fields in entries]

    got = consume_while_producing(pair, lambda client, job: client.xadd("events", {"job": job}), take)
    assert by_site(got) == all_jobs("a", "b")
    stream = settled(pair)["events"]
    assert by_site(bodies(stream)) == all_jobs("a", "b")
    assert stream["groups"]["workers"]["pending"] == []


def test_a_group_gets_a_late_entry_with_an_id_that_it_has_passed(pair):
    a, b = pair
    run(a, "XGROUP CREATE events workers $ MKSTREAM")
    with partition(pair):
        run(a, "XADD events 1-0 job late")
        run(b, "XADD events 2-0 job read; XREADGROUP GROUP workers w STREAMS events >")
    assert settled(pair)["events"]["groups"]["workers"]["pending"] == ["2-0"]
    [[_, entries]] = a.client().xreadgroup("workers", "w", {"events": ">"})
    assert [fields[b"job"] for _, fields in entries] == [b"late"]


@pytest.mark.parametrize("cap", ["MAXLEN 2", "MAXLEN = 2", "MINID 8"])
def test_a_capped_add_trims_nothing_that_only_the_other_site_has_seen(pair, cap):
    a, b = pair
    run(a, "XADD events 1-0 job old1; XADD events 2-0 job old2")
    with partition(pair):
        run(b, "XADD events 3-0 job b1; XADD events 4-0 job b2; XADD events 5-0 job b3")
        run(a, f"XADD events {cap} 8-0 job a1; XADD events {cap} 9-0 job a2")
    assert by_site(bodies(settled(pair)["events"])) == ["a1", "a2", "b1", "b2", "b3"]


def test_a_capped_add_undoes_no_read_at_the_consuming_site(pair):
    a, b = pair
    run(a, "XGROUP CREATE events workers $ MKSTREAM; XADD events 1-0 job 1; XADD events 2-0 job 2")
    with partition(pair):
        run(b, "XREADGROUP GROUP workers w STREAMS events >; XACK events workers 1-0")
        run(a, "XADD events MAXLEN 100 3-0 job 3")
    stream = settled(pair)["events"]
    assert bodies(stream) == ["1", "2", "3"]
    assert stream["groups"] == {"workers": {"last_delivered": "2-0", "pending": ["2-0"]}}


def test_an_approximate_cap_trims_the_same_entries_at_both_sites(pair):
    client = pair["a"].client()
    for n in range(450):
        client.xadd("events", {"job": n}, maxlen=120, approximate=True)
    length = client.xlen("events")
    assert length < 450
    assert bodies(settled(pair)["events"]) == [str(n) for n in range(450 - length, 450)]


def test_a_group_read_is_followed_by_silence(pair):
    a, b = pair
    run(a, "XGROUP CREATE events workers $ MKSTREAM; XADD events 1-0 job 1; XADD events 2-0 job 2")
    pair.wait_equal()
    run(b, "XREADGROUP GROUP workers w STREAMS events >; XACK events workers 1-0")
    assert settled(pair)["events"]["groups"] == {"workers": {"last_delivered": "2-0", "pending": ["2-0"]}}

    def stream_writes():
        names = ("xclaim", "xack", "xadd", "xgroup|setid", "xgroup|createconsumer", "restore")
        return [[calls(site).get(name) for name in names] for site in pair]

    before = stream_writes()
    wait_past(a, now_ms(a) + 1000)
    pair.barrier()
    assert stream_writes() == before
    [pending] = a.client().xpending_range("events", "workers", "-", "+", 10)
    assert (pending["consumer"], pending["times_delivered"]) == (b"w", 1)
