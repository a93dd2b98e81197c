"""Chat formats: messages and tools to tokens, and replies to content, reasoning and tool calls.

In: `protocols` reads an API's request as a `conversation.Chat`. `template` renders it, after
`adapt` has rewritten whatever `probe` found the chat template unable to take. `prompts` tokenizes.

Out: `replies.parser` reads the generated text in one of the `formats`.
"""
