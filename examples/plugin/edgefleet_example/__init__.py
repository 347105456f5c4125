"""A task, a decoder, a runtime and a back end. Entry points in pyproject.toml name each."""
