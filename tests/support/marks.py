import pytest


def slow(*values):
    """One set of a test's parameters that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
