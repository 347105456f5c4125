"""The names of keypoints, by which a data set's are put into the model's order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgefleet_builder.data.matching import NAMELESS
from edgefleet_builder.data.samples import Box, Dataset
from edgefleet_common.errors import InputError
from edgefleet_targets.tasks.pose import moved_keypoint, plain_name

Names = tuple[str, ...]


def are_names(given: Any) -> bool:
    """Numbers, as tools fill them in, are none. Nor is a list that repeats one."""
    if not isinstance(given, list | tuple) or not all(isinstance(it, str) for it in given):
        return False
    is_distinct = len({*map(plain_name, given)}) == len(given)
    return is_distinct and not all(map(NAMELESS.fullmatch, given))


def names_by_class(given: Any, classes: Sequence[str] = ()) -> dict[str, Names]:
    """Reads a list for each class, as in Ultralytics' `kpt_names`, or one list for `classes`."""
    table = given if isinstance(given, dict) else dict.fromkeys(classes, given)
    return {str(label): tuple(names) for label, names in table.items() if are_names(names)}


def common_names(by_class: Mapping[str, Names], count: int) -> Names:
    """The names of `count` keypoints, if all classes have the same."""
    found = {it for it in by_class.values() if len(it) == count}
    return found.pop() if len(found) == 1 else ()


def in_order_of(wanted: Sequence[str], data: Dataset) -> Dataset:
    """Takes the wanted keypoints by name. Those with other names throughout go by their order."""
    places = {}
    for label, names in data.keypoint_names.items() if wanted else ():
        own = {plain_name(it): at for at, it in enumerate(names)}
        if all(plain_name(it) in own for it in wanted):
            places[label] = [own[plain_name(it)] for it in wanted]
        elif (at := moved_keypoint(wanted, names)) is not None:
            lacking = next(it for it in wanted if plain_name(it) not in own)
            raise InputError(
                f"{data.path} has the keypoint {wanted[at][:60]!r} in another place than the "
                f"model, and none named {lacking[:60]!r}. Name them as the model does."
            )

    def ordered(box: Box) -> Box:
        points = box.shape.keypoints
        if box.label not in places or len(points) != len(data.keypoint_names[box.label]):
            return box
        picked = tuple(points[at] for at in places[box.label])
        return replace(box, shape=replace(box.shape, keypoints=picked))

    if not places:
        return data
    samples = [replace(it, boxes=it.boxes and tuple(map(ordered, it.boxes))) for it in data.samples]
    names_now = data.keypoint_names | dict.fromkeys(places, tuple(wanted))
    return replace(data, samples=samples, keypoint_names=names_now)
