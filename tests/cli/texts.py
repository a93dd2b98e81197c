"""Text for the commands' tests, which ends in markup and a control sequence."""

from kvboost.bench.prose import sentences

BODY = " ".join(sentences()[:3]) + " [bold]\x1b[2J"
