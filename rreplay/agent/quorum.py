"""What counts as written."""

from rreplay.agent.acks import acknowledge
from rreplay.agent.feature import Feature
from rreplay.agent.term import Term


class Quorum(Feature):
    async def attend(self, term: Term) -> None:
        await acknowledge(term.tail)
