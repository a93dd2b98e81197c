"""What runs next, and where: admission, a step's rows, guesses and routing. It holds no tensors."""

from kvboost.schedule.drafts import Odds, Outlook, PassCost
from kvboost.schedule.routing import Affinity, marks_of
from kvboost.schedule.rules import Claim, fits, has_rows, may_overtake, share_rows, should_wait

__all__ = [
    "Affinity",
    "Claim",
    "Odds",
    "Outlook",
    "PassCost",
    "fits",
    "has_rows",
    "marks_of",
    "may_overtake",
    "share_rows",
    "should_wait",
]
