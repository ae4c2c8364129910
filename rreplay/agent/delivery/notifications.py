"""`notifications`: a capped local stream with an entry for each remote write."""

from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term
from rreplay.core.effects import OWN_PREFIX
from rreplay.core.merging.batch import Batch

_SUFFIX = b":notifications"


class Notifications(Feature):
    async def attend(self, term: Term) -> None:
        shard = term.tail.shard
        # A batch can write only to its own shard, which the own key's tag names.
        stream = (shard.own_key if shard.is_cluster else OWN_PREFIX) + _SUFFIX

        def notify(batch: Batch) -> None:
            term.merger.folds = not (length := self.context.config.notifications)
            if length:
                batch.notify(stream, length)

        term.merger.folds = not self.context.config.notifications
        term.before_batch.append(notify)
