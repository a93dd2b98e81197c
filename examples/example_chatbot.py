"""Prefix caching: many users share one system prompt, which is prefilled once. Hits are exact."""

from compare import ask

from kvboost import KVBoost

POLICY = """You answer questions for the Harbour Ferry, in one sentence, from these facts.
- Ferries leave the North Pier every 40 minutes, from 06:20 until 22:20.
- The crossing to Gull Island takes 25 minutes.
- A single ticket costs 6 euros, and a return costs 10 euros. Children under 5 travel free.
- Bicycles travel free, but there is room for only 12 on each crossing.
- Dogs are welcome on the open deck, and must be on a lead.
- Cars are not carried. The car park at the North Pier costs 4 euros a day.
- Crossings are cancelled in winds above force 7, and tickets are then refunded in full.
- The cafe on board serves tea, coffee and sandwiches, and takes only cards.
- Lost property is kept at the North Pier office for 30 days.
- Wheelchairs can board every ferry by the ramp at the stern."""


def run(engine: KVBoost) -> None:
    system = {"role": "system", "content": POLICY}
    engine.warm([system])  # as messages, so that the chat template's header is cached too

    for question in ("How long is the crossing?", "What does a return ticket cost?"):
        ask(engine, [system, {"role": "user", "content": question}], question)
