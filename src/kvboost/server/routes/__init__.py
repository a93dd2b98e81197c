"""One module for each protocol. A route turns its body into a `Job`, and a `Run` into JSON."""
