"""What runs next: who is admitted, and how a step's rows are shared. It holds no tensors."""

from kvboost.schedule.drafts import Odds, Outlook, PassCost
from kvboost.schedule.rules import Claim, fits, has_rows, may_overtake, share_rows, should_wait

__all__ = [
    "Claim",
    "Odds",
    "Outlook",
    "PassCost",
    "fits",
    "has_rows",
    "may_overtake",
    "share_rows",
    "should_wait",
]
