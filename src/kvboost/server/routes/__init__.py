"""One module per protocol. A route converts its body to a `Job`, and the `Run` to JSON."""
