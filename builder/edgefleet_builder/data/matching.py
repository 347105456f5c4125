"""How the classes that a data set uses become the model's class numbers."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from edgefleet_builder.data.labels import tidy
from edgefleet_builder.data.samples import Dataset
from edgefleet_common.errors import InputError

NAMELESS = re.compile(r"(label|class)?[ _-]?[0-9]+", re.IGNORECASE)  # As exporters fill them in.
ADVICE = "Correct it, or give the model's class names as `labels` in the spec."


def class_numbers(
    used: Iterable[str], data: Dataset, labels: Sequence[str], classes: int | None, offset: int = 0
) -> tuple[dict[str, int], bool]:
    """Returns the class of each label in `used`, and whether they were matched by name."""
    names = {label: data.class_names.get(label, label) for label in sorted(set(used))}
    places = {label: place for place, label in enumerate(data.class_names)}
    lookup = Lookup(labels)
    found = {label: lookup.find(name) for label, name in names.items()}
    if len(labels) == len(places):  # Two classes may share a name, as ImageNet's cranes do.
        found |= {it: [places[it]] for it in found if places.get(it) in found[it]}
    numeric = all(map(is_number, names.values()))
    if all(len(it) == 1 for it in found.values()) and not (numeric and offset):
        return {label: it[0] for label, it in found.items()}, True
    nameless = all(map(NAMELESS.fullmatch, labels)) or all(
        is_number(it) or NAMELESS.fullmatch(it) for it in names.values()
    )
    fits = (len(labels) or classes) in (None, len(places), len(places) + offset)
    if nameless and fits and names.keys() <= places.keys():
        return {label: places[label] + offset for label in names}, False
    if numeric:
        return {label: int(float(name)) + offset for label, name in names.items()}, False
    label = min((it for it in found if len(found[it]) != 1), key=lambda it: is_number(names[it]))
    problem, advice = "several of the model's labels", ADVICE
    if not found[label]:
        problem, advice = "not among the model's labels", _advice(names[label], labels, lookup)
    raise InputError(f"{data.path} uses the class {names[label]!r}, which is {problem}. {advice}")


def _advice(name: str, labels: Sequence[str], lookup: "Lookup") -> str:
    if len(parts := lookup.split(name)) > 1 and all(map(lookup.find, parts)):
        return "If the model gives several labels at once, set multi_label = true under [output]."
    close = difflib.get_close_matches(name, labels, 1)
    return f"The model has {close[0]!r}. {ADVICE}" if close else ADVICE


def is_number(label: str) -> bool:
    """Whether a label is a whole number, also as a spreadsheet or `numpy.savetxt` writes one."""
    written = re.fullmatch(r"[+-]?[0-9]{1,9}(\.[0-9]*)?([eE]\+?0?[0-9])?", label)
    return written is not None and float(label).is_integer()


def as_flag(text: str) -> bool | None:
    """Reads 0 or 1, or a spreadsheet's word for one. Anything else gives None."""
    if is_number(text):
        return {0.0: False, 1.0: True}.get(float(text))
    return {"false": False, "true": True}.get(text.lower())


class Lookup:
    """Finds a name as it is, then however it is spelt, then as one of `tench, Tinca tinca`."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._exact, self._loose, self._partial = (defaultdict[str, list[int]](list) for _ in "123")
        for index, label in enumerate(labels):
            self._exact[label].append(index)
            self._loose[_loosely(label)].append(index)
            parts = re.split(r",|(?<=^n\d{8}) ", label)  # ImageNet puts its own id first.
            for part in set(map(_loosely, parts)):
                self._partial[part].append(index)

    def find(self, name: str) -> list[int]:
        key = _loosely(name)
        return self._exact.get(name) or self._loose.get(key) or self._partial.get(key, [])

    def split(self, text: str) -> list[str]:
        """Finds the classes in one cell of a table, such as `helmet; vest`."""
        if self.find(text):
            return [text]
        if separator := next((it for it in "|;," if it in text), None):
            return [part for it in text.split(separator) if (part := it.strip())]
        words = text.strip("[]").split()
        return words if all(is_number(it) or self.find(it) for it in words) else [text]


def _loosely(name: str) -> str:
    """Normalises a name's spelling. Roboflow writes a hyphen for a space."""
    return tidy(re.sub(r"_|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold()))
