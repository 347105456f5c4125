"""The names of what a device can fetch, over MQTT or from an offline bundle."""


def file(sha256: str) -> str:
    return f"file/{sha256}"


def metadata(role: str, version: int | None = None) -> str:
    """A role's TUF metadata. Without a version, the newest."""
    return f"metadata/{role}/{version or 'newest'}"


def time(nonce: str) -> str:
    return f"time/{nonce}"


def delta(sha256: str, base: str | None) -> str:
    """An Offer of a delta that makes the file from `base`, or from nothing."""
    return f"delta/{sha256}/{base or 'none'}"
