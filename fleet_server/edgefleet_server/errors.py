"""The errors with which the server refuses a request."""

from edgefleet_common.errors import EdgefleetError, InputError


class UnknownError(InputError):
    """The request names something that does not exist."""

    code = "unknown"


class ConflictError(EdgefleetError):
    """The request is well formed, but the fleet's state does not allow it."""

    code = "conflict"


class DeniedError(EdgefleetError):
    code = "denied"


class ThrottledError(EdgefleetError):
    code = "throttled"


class KeyAbsentError(ConflictError):
    code = "key_absent"

    def __init__(self, role: str) -> None:
        super().__init__(f"The {role} key is kept off this server. Give its file with --key.")


class DamagedError(ConflictError):
    """Something that the server stored cannot be decrypted."""

    code = "damaged"


class StoreError(EdgefleetError):
    """The database or the bucket is away or refuses. The same request may succeed later."""

    code = "store"
