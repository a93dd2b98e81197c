"""Reads the conversation in an API's request as a `Chat`, for the server and for prompt files."""
