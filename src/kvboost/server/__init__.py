"""Speaks other people's protocols over HTTP. It holds no inference logic.

Only `settings` may be imported without the `server` extra.
"""
