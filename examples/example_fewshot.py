"""Few-shot prompting: the same examples precede every input. The first call fills the cache."""

from compare import ask

from kvboost import KVBoost

SHOTS = {
    "The parcel came a day early and nothing was broken.": "positive",
    "I waited an hour, and then the line went dead.": "negative",
    "Best coffee that I have had in years.": "positive",
    "The handle fell off within a week.": "negative",
    "The room was quiet, clean and warm.": "positive",
    "They charged me twice and never wrote back.": "negative",
    "The battery lasts far longer than my old one's.": "positive",
    "Half of the screws were missing from the box.": "negative",
}


def run(engine: KVBoost) -> None:
    shots = [{"role": "system", "content": "Say whether a review is positive or negative."}]
    for review, label in SHOTS.items():
        shots += [{"role": "user", "content": review}, {"role": "assistant", "content": label}]

    for review in ("The soup was cold.", "A wonderful film.", "It broke on the first day."):
        ask(engine, [*shots, {"role": "user", "content": review}], review, tokens=4)
