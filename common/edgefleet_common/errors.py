"""The errors that every package shares, grouped by what the caller does next.

A message names the cause and the next step. A `code` is stable: the log, the CLI and the API all
show the same one.
"""


class EdgefleetError(Exception):
    """The work failed or was refused."""

    code = "failed"
    exit_status = 1


class InputError(EdgefleetError, ValueError):
    """What the caller supplied is wrong. It says nothing about a model, and a retry cannot help."""

    code = "bad_input"
    exit_status = 2


class TooLargeError(InputError):
    """The input is past a stated limit."""

    code = "too_large"


class ModelError(EdgefleetError):
    """A runtime could not load or run the model, or its outputs make no sense."""

    code = "model_error"


class UnavailableError(EdgefleetError):
    """This machine lacks the runtime or the processor. Another artifact may still work."""

    code = "runtime_unavailable"
