"""The HTTP server: OpenAI, Anthropic and TGI protocols over the engine, with no inference logic.

Only `settings` may be imported without the `server` extra.
"""
