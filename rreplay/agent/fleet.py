"""A worker for each of the site's shards."""

import asyncio
import logging

from rreplay.agent.context import Context
from rreplay.agent.feature import Feature
from rreplay.agent.term import Term
from rreplay.agent.worker import Worker
from rreplay.store.connection import RedisError
from rreplay.store.topology import find_masters

log = logging.getLogger(__name__)


class Fleet(Feature):
    def __init__(self, context: Context, terms: dict[str, Term], features: list[Feature]) -> None:
        super().__init__(context, terms)
        self.workers: dict[str, Worker] = {}
        self._terms, self._features = terms, features

    @property
    def ready(self) -> bool:
        workers = self.workers.values()
        tailing = bool(workers) and all(worker.state in ("active", "standby") for worker in workers)
        return tailing and all(term.synced for term in self.terms.values())

    async def run(self) -> None:
        problem = None
        async with asyncio.TaskGroup() as tasks:
            while not self.workers:
                try:
                    masters = await find_masters(self.context.config)
                except (OSError, RedisError) as error:
                    if str(error) != problem:
                        log.warning("waiting for Redis: %s", problem := str(error))
                    await asyncio.sleep(0.2)
                    continue
                for master in masters:
                    self.workers[master.shard] = worker = Worker(
                        self.context, master, self._terms, self._features
                    )
                    tasks.create_task(worker.run())
