"""The builder, which turns a spec into a release."""

from typing import TYPE_CHECKING, Any

from edgefleet_targets.privacy import silence_vendors

if TYPE_CHECKING:
    from edgefleet_builder.release import build

__all__ = ["build"]

silence_vendors()  # Here, because any module below may import a vendor's library.


def __getattr__(name: str) -> Any:
    """Imports `build` on first use, so that the process that times a model stays small."""
    if name != "build":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgefleet_builder.release import build

    return build
