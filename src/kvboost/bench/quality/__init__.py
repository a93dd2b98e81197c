"""The quality benchmark: answers with KV reuse, against a full prefill of the same prompts."""
