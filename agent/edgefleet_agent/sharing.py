"""The `[sharing]` table of a device's own file: what is hidden before a picture leaves."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from edgefleet_targets.tracking.rules import Point

Polygon = Annotated[tuple[Point, ...], msgspec.Meta(min_length=3, max_length=64)]
Regions = Annotated[tuple[Polygon, ...], msgspec.Meta(max_length=32)]


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to hide in one picture."""

    regions: Regions | None = None  # All that lies outside them.
    blur: tuple[str, ...] = ()  # Objects of these classes,
    blur_model: str | None = None  # as this model finds them. By default, the picture's own.


class Sharing(Limits, frozen=True):
    camera_regions: dict[str, Regions] = {}  # In the place of `regions`.

    def for_camera(self, camera: str | None) -> Limits:
        """Where some cameras have regions, any other shows nothing, and nor do callers' inputs.

        A name may be a slip, or the server's new name for the same source. A caller may post a
        camera's frames.
        """
        otherwise = () if self.camera_regions and self.regions is None else self.regions
        regions = self.camera_regions.get(camera or "", otherwise)
        return Limits(regions, self.blur, self.blur_model)


def names_of(limits: Iterable[Limits]) -> tuple[str, ...]:
    """What they hide, in the words that the server is told."""
    every: Sequence[Limits] = list(limits)
    has_regions = any(it.regions is not None or getattr(it, "camera_regions", ()) for it in every)
    return ("regions",) * has_regions + ("blur",) * any(it.blur for it in every)
