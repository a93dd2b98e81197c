"""A reply whose tokens somebody else chooses."""

from torch import Tensor

from kvboost.arrays import Ints
from kvboost.engine.outputs import Reply, TokenDelta


class FedReply(Reply):
    """It is given logits, and waits for `feed`. Only its caller ends it."""

    logits: Tensor

    def extend(self, logits: Tensor, history: Ints) -> TokenDelta:
        self.logits, self.awaits_token = logits.clone(), True
        return TokenDelta(-1, "", None, is_last=False)

    def feed(self, token: int) -> None:
        self.tokens.append(token)
        self.awaits_token = False
