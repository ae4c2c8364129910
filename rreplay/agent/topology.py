"""The jobs that decide where writes go, and when they count as written."""

from collections.abc import Mapping

from rreplay.agent.context import Context
from rreplay.agent.failed import FailedEntries
from rreplay.agent.feature import Feature
from rreplay.agent.holdback import Holdback
from rreplay.agent.notifications import Notifications
from rreplay.agent.quorum import Quorum
from rreplay.agent.reach import Reach
from rreplay.agent.readonly import ReadOnly
from rreplay.agent.reconcile import Reconciliation
from rreplay.agent.refusals import Refusals
from rreplay.agent.routes import Routes
from rreplay.agent.term import Term


def topology_features(context: Context, terms: Mapping[str, Term]) -> list[Feature]:
    kinds = (Routes, Reach, ReadOnly, Quorum, Holdback, Notifications, FailedEntries)
    refusals = Refusals(context, terms)
    return [refusals, *(kind(context, terms) for kind in kinds), Reconciliation(context, terms, refusals)]
