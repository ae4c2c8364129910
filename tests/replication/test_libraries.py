"""Real libraries, unchanged, across two sites."""

import os
import sys
from pathlib import Path

import celery
import django
import library_jobs
import limits
import pytest
import rq
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import caches
from django.test import override_settings
from sites_kit import PATIENCE, partition, run, settled

from rreplay.lab import wait_until
from rreplay.lab.host import Process

ROUNDS = 15


def start_worker(lab, site, *arguments):
    worker = Process(lab.host, "worker")
    env = {"JOBS_URL": site.redis.url, "PYTHONPATH": str(Path(__file__).parent)}
    worker.spawn([sys.executable, "-m", *arguments], os.environ | env)
    return worker


def produce_at_both(group, worker, done, enqueue):
    """Jobs by name: some made while the sites are linked, some while they are cut off, and some after."""
    jobs = {}

    def produce(phase):
        for n in range(ROUNDS):
            for site in group:
                name = f"{site}-{phase}-{n}"
                jobs[name] = enqueue(site, name)

    done.touch()
    produce("starting")
    worker.wait_for(done.read_text, 2 * PATIENCE, "to run a job")
    produce("linked")
    group.cut("a", "b")
    produce("cut")
    group.heal()
    produce("healed")
    worker.wait_for(lambda: set(done.read_text().split()) == jobs.keys(), 3 * PATIENCE, "to run every job")
    return jobs


def test_rq_runs_each_job_of_both_sites_once(lab, new_pair, tmp_path):
    a, b = group = new_pair()
    done = tmp_path / "done"
    worker = start_worker(lab, b, "rq.cli", "worker", "--url", b.redis.url, "-w", "rq.worker.SimpleWorker")
    queues = {site: rq.Queue(connection=site.client()) for site in group}
    jobs = produce_at_both(
        group, worker, done, lambda site, name: queues[site].enqueue(library_jobs.record, str(done), name)
    )
    wait_until(lambda: all(job.is_finished for job in jobs.values()), PATIENCE, "every job to be finished")
    assert [job.return_value() for job in jobs.values()] == [name.upper() for name in jobs]
    settled(group)
    worker.kill()
    settled(group)
    assert sorted(done.read_text().split()) == sorted(jobs)
    assert (len(queues[a]), queues[a].finished_job_registry.count) == (0, len(jobs))


def test_celery_runs_each_task_of_both_sites_once(lab, new_pair, tmp_path):
    _, b = group = new_pair(settings={"publish": ["celery-task-meta-*"]})
    done = tmp_path / "done"
    worker = start_worker(lab, b, "celery", "-A", "library_jobs", "worker", "--pool", "solo")
    apps = {site: celery.Celery(broker=site.redis.url, backend=site.redis.url) for site in group}
    tasks = produce_at_both(
        group, worker, done, lambda site, name: apps[site].send_task("record", (str(done), name))
    )
    assert [task.get(timeout=PATIENCE) for task in tasks.values()] == [name.upper() for name in tasks]
    settled(group)
    worker.kill()
    assert not {"celery", "unacked", "unacked_index"} & settled(group).keys()
    assert sorted(done.read_text().split()) == sorted(tasks)


@pytest.fixture
def django_pair(pair):
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup()
    backend = "django.core.cache.backends.redis.RedisCache"
    with override_settings(CACHES={s.name: {"BACKEND": backend, "LOCATION": s.redis.url} for s in pair}):
        yield pair


def test_djangos_cache_is_shared_and_clear_empties_it_everywhere(django_pair):
    a, b = caches["a"], caches["b"]
    a.set_many({"page": {"title": "home"}, "hits": 0, "stale": 1})
    with partition(django_pair):
        a.incr("hits", 2)
        b.incr("hits", 3)
        b.delete("stale")
        b.touch("page", None)
    settled(django_pair)
    for cache in (a, b):
        assert cache.get_many(["page", "hits", "stale"]) == {"page": {"title": "home"}, "hits": 5}
    b.clear()
    b.set("fresh", 1)
    assert settled(django_pair).keys() == {":1:fresh"}


def test_a_django_session_follows_its_user_and_a_logout_stays(django_pair):
    def session(site, key=None):
        with override_settings(SESSION_CACHE_ALIAS=site):
            return SessionStore(key)

    login = session("a")
    login["user"] = 7
    login.save()
    key = login.session_key
    with partition(django_pair):
        visit = session("b", key)
        assert visit["user"] == 7
        visit["cart"] = 3
        visit.save()
        run(django_pair["b"], "SET stamped 1")
        session("a", key).flush()
    settled(django_pair)
    assert [session(site, key).exists(key) for site in "ab"] == [False, False]


@pytest.mark.parametrize("strategy", ["fixed-window", "moving-window", "sliding-window-counter"])
def test_limits_counts_the_hits_of_both_sites(pair, strategy):
    storages = [limits.storage.storage_from_string(site.redis.url) for site in pair]
    a, b = limiters = [limits.strategies.STRATEGIES[strategy](storage) for storage in storages]
    limit = limits.parse("10/day")
    assert a.hit(limit, "user")
    with partition(pair):
        assert all(limiter.hit(limit, "user") for _ in range(3) for limiter in limiters)
    settled(pair)
    assert [limiter.get_window_stats(limit, "user").remaining for limiter in limiters] == [3, 3]
    assert [b.hit(limit, "user") for _ in range(4)] == [True, True, True, False]
    assert all(entry.deadline for entry in pair.wait_equal().values())
    assert not a.hit(limit, "user")
