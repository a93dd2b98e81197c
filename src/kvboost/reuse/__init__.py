"""Decides what is moved, which of it is repaired, and how the rest is corrected."""

from kvboost.reuse.drift import Correction
from kvboost.reuse.plan import MovePlan, plan_moves, worth_continuing
from kvboost.reuse.repair import Repair

__all__ = ["Correction", "MovePlan", "Repair", "plan_moves", "worth_continuing"]
