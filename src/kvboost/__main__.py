from kvboost.cli import run

run()
