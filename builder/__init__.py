"""From a spec to a release."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from builder.release import build

__all__ = ["build"]


def __getattr__(name: str) -> Any:
    """On first use, so that the process which times a model does not load the whole builder."""
    if name != "build":
        raise AttributeError(f"module 'builder' has no attribute {name!r}")
    from builder.release import build

    return build
