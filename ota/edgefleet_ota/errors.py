"""Why an update did not happen, grouped by what the device does next."""

from edgefleet_common.errors import EdgefleetError


class TransferError(EdgefleetError):
    """The same update may succeed later. Retry, and count nothing against the model."""

    code = "transfer_failed"


class NotFoundError(TransferError):
    code = "not_found"


class TamperedError(TransferError):
    """Bytes differ from what was signed. They are thrown away; an honest copy may still come."""

    code = "tampered"


class UntrustedError(TransferError):
    """The repository's metadata is expired, replayed or wrongly signed."""

    code = "untrusted_metadata"


class RejectedError(EdgefleetError):
    """This update cannot succeed here. Report it and keep serving."""

    code = "rejected"


class BadSignatureError(RejectedError):
    code = "bad_signature"


class ReplayedError(RejectedError):
    code = "replayed"


class MisaddressedError(RejectedError):
    code = "misaddressed"


class UnsignedReleaseError(RejectedError):
    code = "unsigned_release"


class MalformedError(RejectedError):
    code = "malformed"


class UnsupportedError(RejectedError):
    """Written by a later version, and needs something that this one lacks."""

    code = "unsupported"


class WrongAnswersError(RejectedError):
    code = "wrong_answers"


class CodeNotAllowedError(RejectedError):
    """The release holds Python steps, and this machine's owner has not allowed code."""

    code = "code_not_allowed"
