"""The plan, and the planners that make one from offsets, intervals or trees. `format.py` says what a plan holds."""

from packattn.plan.format import CLASSES, HEADER_ROWS, MAX_TOKENS, SLOT_TOKENS, SLOT_WORDS, Documents, Plan
from packattn.plan.ops import plan_intervals, plan_pack, plan_tree

__all__ = [
    "CLASSES",
    "HEADER_ROWS",
    "MAX_TOKENS",
    "SLOT_TOKENS",
    "SLOT_WORDS",
    "Documents",
    "Plan",
    "plan_intervals",
    "plan_pack",
    "plan_tree",
]
