from kvboost.cli import main

main()
