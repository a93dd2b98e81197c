"""The official SDKs, with their checks of every response's types turned on."""

import anthropic
import openai

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
STRICT = {"max_retries": 0, "_strict_response_validation": True}


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="a", **STRICT)


def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key="b", **STRICT)


def final_message(client, **asked):
    """Stream a message from Anthropic's client, and return what the client makes of the events."""
    with client.messages.stream(**asked) as stream:
        return stream.get_final_message()
