"""Parses a reply into content, reasoning and tool calls while it is being generated."""
