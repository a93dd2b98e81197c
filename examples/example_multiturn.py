"""A conversation. The KV of each reply is kept too, so a turn reads only the user's new words."""

from compare import ask

from kvboost import KVBoost

TURNS = (
    "I have three days in Lisbon. Name one thing to see, in one sentence.",
    "And one dish to eat there?",
    "Which city was I asking about?",
)


def run(engine: KVBoost) -> None:
    messages = []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": ask(engine, messages, turn, tokens=48)})
