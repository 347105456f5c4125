"""A decoder, a runtime and a back end. Each is found by an entry point in pyproject.toml."""
