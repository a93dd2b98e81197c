"""From logits to tokens and text: the sampler, grammars and the detokenizer."""
