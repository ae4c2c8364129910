"""What the tests of full sync and verification share."""

import json
import os

from rreplay.lab import wait_until


def fill(client, prefix, count, size=8):
    """Random values, which no ring compresses."""
    for start in range(0, count, 1000):
        client.mset({f"{prefix}{n}": os.urandom(size) for n in range(start, min(count, start + 1000))})


def every_type(client, prefix):
    """Each in its small encoding, and large enough to travel in pieces."""
    for name, count in ((f"{prefix}small", 3), (f"{prefix}big", 3000)):
        items = [b"%d-%s" % (n, os.urandom(50).hex().encode() if count > 3 else b"") for n in range(count)]
        client.set(f"{name}:string", b"".join(items), ex=3600)
        client.rpush(f"{name}:list", *items)
        client.sadd(f"{name}:set", *items)
        client.sadd(f"{name}:integers", *range(count))
        client.hset(f"{name}:hash", mapping=dict(zip(items, items, strict=True)))
        client.expire(f"{name}:hash", 3600)
        client.zadd(f"{name}:zset", {item: n / 3 for n, item in enumerate(items)})
        client.pfadd(f"{name}:sketch", *items)
        with client.pipeline(transaction=False) as pipe:
            for item in items:
                pipe.xadd(f"{name}:stream", {"item": item})
            pipe.execute()
        client.xgroup_create(f"{name}:stream", "workers", 0)
        client.xreadgroup("workers", "first", {f"{name}:stream": ">"}, count=2)


def stamped(site, *commands):
    with site.client(single_connection_client=True) as client:
        for command in commands:
            client.execute_command(*command.split())
        assert client.wait(1, 30_000) == 1


def report(site, *args):
    result = site.agent.cli(*args, "--json")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


def wait_live(*sites):
    def live(site):
        shards = site.agent.status()["sync"].values()
        return shards and all(shard["phase"] == "live" for shard in shards)

    for site in sites:
        wait_until(lambda site=site: live(site), 60, f"{site} to be live")


def wait_syncs(site, cause, count=1):
    def done():
        samples = site.agent.metrics()
        return sum(
            s.value for s in samples if (s.name, s.labels) == ("rreplay_full_syncs_total", {"cause": cause})
        )

    wait_until(lambda: done() >= count, 60, f"{site} to finish a full sync for {cause}")


def behind_the_stream(site, *command):
    script = "redis.set_repl(redis.REPL_NONE) return redis.call(unpack(ARGV))"
    [server] = site.masters()
    server.admin.eval(script, 0, *command)
