"""Sums of clients' vectors in which no server sees any one vector."""

from fedmm_audit.secure_sum.crypten_backend import CryptenServers, require_installed
from fedmm_audit.secure_sum.encoding import FixedPoint
from fedmm_audit.secure_sum.graph import Plan, make_plan
from fedmm_audit.secure_sum.masking import masked_sum
from fedmm_audit.secure_sum.messages import ServerView
from fedmm_audit.secure_sum.rounds import Outcome, Stage

__all__ = [
    "CryptenServers",
    "FixedPoint",
    "Outcome",
    "Plan",
    "ServerView",
    "Stage",
    "make_plan",
    "masked_sum",
    "require_installed",
]
