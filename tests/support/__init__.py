"""What the tests and benchmarks of the server and the agent share."""
