"""The operator's commands. Each imports its heavy packages on use, so the rest start fast."""
