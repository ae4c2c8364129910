"""The jobs that decide where writes go, and when they count as written."""

from collections.abc import Mapping

from rreplay.agent.context import Context
from rreplay.agent.delivery.failed import FailedEntries
from rreplay.agent.delivery.holdback import Holdback
from rreplay.agent.delivery.notifications import Notifications
from rreplay.agent.delivery.quorum import Quorum
from rreplay.agent.delivery.reach import Reach
from rreplay.agent.delivery.readonly import ReadOnly
from rreplay.agent.delivery.reconcile import Reconciliation
from rreplay.agent.delivery.refusals import Refusals
from rreplay.agent.delivery.routes import Routes
from rreplay.agent.feature import Feature
from rreplay.agent.shard.term import Term


def delivery_features(context: Context, terms: Mapping[str, Term]) -> list[Feature]:
    kinds = (Routes, Reach, ReadOnly, Quorum, Holdback, Notifications, FailedEntries)
    refusals = Refusals(context, terms)
    return [refusals, *(kind(context, terms) for kind in kinds), Reconciliation(context, terms, refusals)]
