"""Tells an error that passes from damage. A shortage says nothing about a file or a model."""

import errno

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)


class ShortageError(OSError):
    code = "shortage"


def is_shortage(error: BaseException) -> bool:
    """Of open files, memory, processes or threads."""
    if isinstance(error, RuntimeError):
        return "can't start new thread" in str(error)
    if isinstance(error, MemoryError | ShortageError):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING
