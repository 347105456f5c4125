"""From a spec to a release."""

from typing import TYPE_CHECKING, Any

from edgefleet_targets.privacy import silence_vendors

if TYPE_CHECKING:
    from edgefleet_builder.release import build

__all__ = ["build"]

silence_vendors()  # Here, because any module below may import a vendor's library.


def __getattr__(name: str) -> Any:
    """On first use, so that the process which times a model does not load the whole builder."""
    if name != "build":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgefleet_builder.release import build

    return build
