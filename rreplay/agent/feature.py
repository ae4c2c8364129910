"""The shape of a job that runs beside the workers, such as recovery or quorums."""

from collections.abc import Mapping
from typing import Any

from rreplay.agent.console.control import Command
from rreplay.agent.context import Context
from rreplay.agent.shard.term import Term


class Feature:
    def __init__(self, context: Context, terms: Mapping[str, Term]) -> None:
        self.context = context
        self.terms = terms  # of the shards whose lease this agent holds now
        self.commands: dict[str, Command] = {}

    async def run(self) -> None:
        """For the life of the agent."""

    async def attend(self, term: Term) -> None:
        """For the life of one term. What comes before the first `await` comes before its first batch."""

    def status(self) -> dict[str, Any]:
        """Merged into the status report."""
        return {}

    def problems(self) -> list[str]:
        """One line for each thing that the operator should know of now."""
        return []
