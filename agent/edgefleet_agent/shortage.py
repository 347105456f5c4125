"""Recognises a shortage, which passes, and says nothing about a file or a model."""

import errno
import os

_SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate", "failed to map segment", "Cannot allocate")
TOO_MUCH_MEMORY = "too_much_memory"


class ShortageError(OSError):
    code = "shortage"


def is_shortage(error: BaseException) -> bool:
    """Whether the error is a lack of open files, memory, processes or threads."""
    if isinstance(error, RuntimeError):
        return "can't start new thread" in str(error)
    if isinstance(error, MemoryError | ShortageError):
        return True
    return isinstance(error, OSError) and error.errno in _SHORTAGE_ERRNOS


def shortage_behind(error: BaseException | None) -> str | None:
    """The code of a shortage among an error's causes. A native library says it only in words."""
    while error:
        if isinstance(error, MemoryError) or any(it in str(error) for it in _OUT_OF_MEMORY):
            return TOO_MUCH_MEMORY
        if is_shortage(error) or any(os.strerror(it) in str(error) for it in _SHORTAGE_ERRNOS):
            return ShortageError.code
        error = error.__cause__ or error.__context__
    return None
