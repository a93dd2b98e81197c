"""Multi-turn chat: the KV of each response is cached too, so a turn prefills only the new text."""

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
