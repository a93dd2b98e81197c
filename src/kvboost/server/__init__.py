"""The HTTP server: OpenAI, Anthropic and TGI protocols over the engine, with no inference logic.

Only `settings` and `listener` may be imported without the `server` extra.
"""
