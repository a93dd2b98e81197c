"""Makes any model prefer a given reply. Its forward passes and its grammar are the real ones."""

from weakref import WeakKeyDictionary

from kvboost.sampling.sampler import Sampler


def script_replies(patch, tokenizer, reply_to):
    """`reply_to` gives the text for a prompt's text. The end token follows it."""
    adjust, remaining = Sampler._adjust, WeakKeyDictionary()

    def biased(self, logits, history):
        if self not in remaining:
            reply = reply_to(tokenizer.decode(history.tolist()))
            tokens = tokenizer.encode(reply, add_special_tokens=False)
            remaining[self] = iter([*tokens, tokenizer.eos_token_id])
        if (token := next(remaining[self], None)) is not None:
            logits = logits.clone()
            logits[token] += 1000
        return adjust(self, logits, history)

    patch.setattr(Sampler, "_adjust", biased)
