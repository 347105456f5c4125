"""Class names, and how the labels in a data set become the model's class numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from builder.data.files import read_document, read_text
from device_targets.errors import InputError

MAX_LABELS_MB = 16


def read_labels(path: Path) -> list[str]:
    """One name a line, or a YAML or JSON file that holds them, perhaps under `names`."""
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        document = read_document(path)
        if isinstance(document, dict):
            document = document.get("names", document.get("id2label", document))
        names = names_in(document)
    else:
        names = [
            name for line in read_text(path, MAX_LABELS_MB).splitlines() if (name := _tidy(line))
        ]
    if not names:
        raise InputError(f"{path} holds no class names. Write one name a line.")
    return names


def names_in(value: Any) -> list[str]:
    """From a list, or a mapping from 0, 1, 2 and so on. Anything else holds none."""
    if isinstance(value, dict):
        by_number = {str(key): name for key, name in value.items()}
        value = [by_number.get(str(index)) for index in range(len(value))]
    if isinstance(value, list) and all(isinstance(name, str | int | float) for name in value):
        return [_tidy(str(name)) or str(index) for index, name in enumerate(value)]
    return []


def class_numbers(
    used: Iterable[str], own_names: Mapping[str, str], labels: Sequence[str], where: Path
) -> dict[str, int]:
    """The class of each label that the data uses: by name if all are known, or else by place."""
    names = {label: own_names.get(label, label) for label in sorted(set(used))}
    lookup = _Lookup(labels)
    found = {label: lookup.find(name) for label, name in names.items()}
    if all(len(classes) == 1 for classes in found.values()):
        return {label: classes[0] for label, classes in found.items()}
    if own_names and len(labels) in (0, len(own_names)):
        places = {label: place for place, label in enumerate(own_names)}
        if names.keys() <= places.keys():
            return {label: places[label] for label in names}
    if all(map(is_number, names.values())):
        return {label: int(float(name)) for label, name in names.items()}
    label = min((label for label in found if len(found[label]) != 1), key=is_number)
    problem = "several of the model's labels" if found[label] else "not among the model's labels"
    raise InputError(
        f"{where} uses the class {names[label]!r}, which is {problem}. "
        "Correct it, or give the model's class names as `labels` in the spec."
    )


def is_number(label: str) -> bool:
    """Also as a spreadsheet or `numpy.savetxt` writes a whole number."""
    written = re.fullmatch(r"[+-]?[0-9]{1,9}(\.[0-9]*)?([eE]\+?0?[0-9])?", label)
    return written is not None and float(label).is_integer()


class _Lookup:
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


def _loosely(name: str) -> str:
    return _tidy(unicodedata.normalize("NFKC", name).casefold().replace("_", " "))


def _tidy(name: str) -> str:
    return " ".join(name.split())
