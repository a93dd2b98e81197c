"""Chat formats: messages and tools to tokens, and generated text to tool calls."""
