"""Lets a model of pixels be scored on data with more classes than it has, as COCO has."""

from collections.abc import Sequence
from dataclasses import replace

from edgefleet_builder.data.matching import Lookup
from edgefleet_builder.data.samples import Box, Dataset
from edgefleet_targets.tasks.segmentation import BACKGROUND

NAMED = 12


def without_other_classes(data: Dataset, labels: Sequence[str]) -> Dataset:
    """Makes crowds of the classes that the model lacks, so that their pixels do not count.

    That is only done if the data has more classes, and most of the model's are among them. Or else
    an unknown name is more likely a mistake, and stops the build.
    """
    lookup, names = Lookup(labels), data.class_names
    known = {label: name for label, name in names.items() if lookup.find(name)}
    met = {number for name in known.values() for number in lookup.find(name)}
    unmet = [it for n, it in enumerate(labels) if n not in met and not BACKGROUND.fullmatch(it)]
    used = {box.label for it in data.samples for box in it.boxes or ()}
    others = sorted(names[it] for it in used & names.keys() - known.keys())
    if not others or len(names) <= len(labels) or len(met) <= len(unmet):
        return data

    def kept(box: Box) -> Box:
        return box if box.label in known else replace(box, label=min(known), crowd=True)

    warning = (
        f"The model lacks {len(others)} classes of {data.path}, such as {', '.join(others[:3])}. "
        "Their pixels are not scored."
    )
    if unmet:
        warning += f" Rename any of them that the model calls {', '.join(unmet[:NAMED])}."
    samples = [replace(it, boxes=tuple(map(kept, it.boxes or ()))) for it in data.samples]
    return replace(data, samples=samples, class_names=known, warnings=(warning,))
