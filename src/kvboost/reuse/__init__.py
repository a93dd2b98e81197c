"""Decides what of a prompt is moved, and which moved tokens are repaired."""

from kvboost.reuse.plan import Plan, plan_moves, worth_continuing
from kvboost.reuse.repair import Repair

__all__ = ["Plan", "Repair", "plan_moves", "worth_continuing"]
