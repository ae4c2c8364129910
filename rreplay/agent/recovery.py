"""Brings a shard whose past is unknown back in line with the other sites."""

from rreplay.agent.feature import Feature
from rreplay.agent.term import Term
from rreplay.errors import UserError


class Recovery(Feature):
    async def attend(self, term: Term) -> None:
        start, node = term.tail.start, term.master.node
        if start.history == "broken":
            raise UserError(f"Redis at {node} no longer has the stream that this agent missed")
        if start.has_data:
            raise UserError(f"Redis at {node} already holds data; start with an empty one")
