"""Reads a model's class names from a label file, in the forms in which tools write one.

A class that a file passes over is named by its number, so that later classes keep their places.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefleet_builder.data.files import parse_yaml, plain_heading, read_document
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.text_files import Row, Score, parse_table, read_text

MAX_LABELS_MB = 16
MAX_CLASSES = 1_000_000
LIST_KEYS = (
    *(
        "names",
        "id2label",
        "label2id",
        "class_to_idx",
        "idx_to_class",
        "class_indices",
        "class_names",
    ),
    *("label_names", "categories", "classes", "labels"),
)
NAME_KEYS = ("displayname", "name", "classname", "labelname", "label", "class", "category")
NUMBER_KEYS = (
    *("id", "index", "idx", "classid", "labelid", "categoryid", "classindex", "labelindex"),
    *("classidx", "number", "class", "label"),
)
NUMBER_FIRST = re.compile(
    r"""["']?(?P<number>\d{1,9})(?:\.0+)?(?:[eE]\+0+)?["']?"""
    r"(?P<gap>\s*[:,;=|]\s*|[.)]\s+|\s+-\s+|\s+)(?P<name>\S.*)"
)
NUMBER_LAST = re.compile(r"(?P<name>.*?[^\s:,;=])(?P<gap>[\s:,;=]{1,40})(?P<number>\d{1,9})")
UNUSED = ("n/a", "???", "-", "unused")


@dataclass(frozen=True)
class _Listing:
    names: dict[int, str]
    numbered: bool = True  # Or else the numbers are those of the lines, from 0.


def read_labels(path: Path, classes: int | None = None) -> list[str]:
    """Reads class names in the model's order. `classes` is how many it has, where that is known."""
    listing = _read(path, classes)
    gaps = set(range(max(listing.names))) - listing.names.keys()
    if classes is None and gaps and not listing.numbered:
        raise InputError(
            f"{path}, line {min(gaps) + 1} is empty. If it stands for an unused class, write ??? "
            "there. If not, remove it."
        )
    if classes is None and 0 in gaps:
        raise InputError(
            f"{path} numbers its classes from {min(listing.names)}, and nothing shows which of "
            "them is class 0. Number them from 0, or add a class 0 for the background."
        )
    return _in_order(listing, classes)


def labels_in_text(text: str, where: object, classes: int | None = None) -> list[str]:
    """Reads a list that a program wrote. An empty line keeps its place unless `classes` forbids."""
    return _in_order(_checked(_parse(text.removeprefix("\ufeff"), where, classes), where), classes)


def names_in(value: Any) -> list[str]:
    """Reads names from a list, or a mapping between numbers and names. Anything else holds none."""
    names = _numbered(value)
    return _in_order(_Listing(names), None) if names and max(names) < MAX_CLASSES else []


def names_by_id(path: Path) -> dict[str, str]:
    """Reads a file like ImageNet's class index, in the model's order. It is empty for any other."""
    index = read_document(path) if path.suffix.lower() == ".json" else None
    if not isinstance(index, dict) or not all(map(_is_index, index)):
        return {}
    entries = (index[key] for key in sorted(index, key=int))
    return {str(it[0]): tidy(str(it[1])) for it in entries if _is_pair(it)}


def count_labels(path: Path) -> int:
    """Counts a file's labels without its gaps, or gives 0 if that needs the model's class count."""
    try:
        return len(_read(path, None).names)
    except InputError:
        return 0


def tidy(name: str) -> str:
    return " ".join(name.split())


def _read(path: Path, classes: int | None) -> _Listing:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return _checked(_Listing(_numbered(read_document(path))), path)
    return _checked(_parse(read_text(path, MAX_LABELS_MB), path, classes), path)


def _checked(listing: _Listing, where: object) -> _Listing:
    if not listing.names:
        raise InputError(
            f"{where} holds no class names. Write one name a line, or give each name a number of "
            "its own."
        )
    if max(listing.names) >= MAX_CLASSES:
        raise TooLargeError(f"{where} numbers its classes past the limit of {MAX_CLASSES:,}.")
    return listing


def _in_order(listing: _Listing, classes: int | None) -> list[str]:
    names = listing.names
    if len(names) == classes:
        return [names[number] or str(place) for place, number in enumerate(sorted(names))]
    first = int(listing.numbered and 0 not in names and max(names) == classes)
    return [names.get(index + first) or str(index) for index in range(max(names) + 1 - first)]


def _numbered(value: Any) -> dict[int, str]:
    """Reads names by number from JSON or YAML. It is empty if that is not a list of classes."""
    if isinstance(value, dict):
        inner = (value[key] for key in LIST_KEYS if isinstance(value.get(key), list | dict))
        value = next(inner, value)
    if isinstance(value, dict):
        pairs = [(v, k) for k, v in value.items()] if _maps_names(value) else list(value.items())
    elif isinstance(value, list | tuple):
        pairs = [_with_number(it, place) for place, it in enumerate(value)]
    else:
        return {}
    names = {}
    for number, entry in pairs:
        name = _field(entry, NAME_KEYS, entry)
        if _is_pair(name):  # ImageNet's index: its id, then the name.
            name = name[1]
        if not _is_index(number) or not isinstance(name, str | int | float | None):
            return {}
        names[int(number)] = "" if name is None else tidy(str(name))
    return names if len(names) == len(pairs) else {}


def _with_number(entry: Any, place: int) -> tuple[Any, Any]:
    """Numbers an entry of a list by its place, unless it holds a number beside its name."""
    if _is_pair(entry):
        first, second = entry
        if _is_index(second) and not _is_index(first):
            return second, first
        return (first, second) if _is_index(first) else (place, entry)
    label = _field(entry, NUMBER_KEYS[-2:], None)
    is_number = isinstance(label, int) and _field(entry, NAME_KEYS, None) != label
    return _field(entry, NUMBER_KEYS[:-2], label if is_number else place), entry


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _maps_names(mapping: dict[Any, Any]) -> bool:
    """Whether the keys are the names. Keras writes {"0": 0, "1": 1, "10": 2} for such folders."""
    if not all(map(_is_index, mapping)):
        return True
    values = [it for it in mapping.values() if isinstance(it, int)]
    return sorted(values) == list(range(len(mapping))) and all(isinstance(k, str) for k in mapping)


def _field(entry: Any, keys: tuple[str, ...], default: Any) -> Any:
    fields = {plain_heading(str(k)): v for k, v in entry.items()} if isinstance(entry, dict) else {}
    return next((fields[key] for key in keys if key in fields), default)


def _is_index(value: Any) -> bool:
    return isinstance(value, str | int) and bool(re.fullmatch("[0-9]{1,9}", str(value).strip()))


def _parse(text: str, where: object, classes: int | None) -> _Listing:
    if re.search(r"^\s{0,80}item\s*:?\s*\{", text, re.MULTILINE):
        return _Listing(_label_map(text, where))
    if text.lstrip().startswith(("{", "[")) and text.rstrip().endswith(("}", "]")):
        with contextlib.suppress(InputError):  # Or else the names are such as [PAD].
            return _Listing(_numbered(parse_yaml(text, where)))
    lines = {i: it.strip() for i, it in enumerate(text.splitlines()) if tidy(it).strip(",;")}
    content = [line for line in lines.values() if not line.startswith("#")]
    if content and all(re.fullmatch(r"[^:]+:(\d+,\d+,\d+)?:[^:]*:[^:]*", it) for it in content):
        return _Listing(dict(enumerate(it.partition(":")[0] for it in content)))  # CVAT's.
    if names := _table(content) or _numbered_lines(content, where, classes):
        return _Listing(names)
    is_double_spaced = len(lines) > 2 and list(lines) == list(range(0, 2 * len(lines), 2))
    if is_double_spaced and classes != 2 * len(lines) - 1:
        lines = dict(enumerate(lines.values()))
    return _Listing({i: _unquoted(line) for i, line in lines.items()}, numbered=False)


def _label_map(text: str, where: object) -> dict[int, str]:
    """Reads TensorFlow's label_map.pbtxt. Blocks inside an item, such as keypoints, are skipped."""
    items: list[dict[str, str]] = []
    depth = 0
    quoted = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
    for token in re.finditer(rf"#.*|[{{}}]|\b(\w+)\s*:\s*({quoted}|[\w-]+)", text):
        if token[0] == "{" and depth == 0:
            items.append({})
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if token[1] and depth == 1 and items:
            items[-1][token[1]] = re.sub(r"""\\(["'\\])""", r"\1", _unquoted(token[2]))
    if depth or not all("id" in item for item in items):
        raise InputError(f"{where} is not a whole label map. Each item needs an id and a name.")
    return _numbered(items)


def _table(lines: list[str]) -> dict[int, str]:
    """Reads names from a table with a header, such as index,name. Empty if it is not one."""

    def score(rows: list[Row]) -> Score:
        return (_columns(rows) is not None,)

    try:
        rows = parse_table("\n".join(lines), "", score)
    except InputError:
        return {}
    if (columns := _columns(rows)) is None:
        return {}
    number, name = columns
    return _numbered(
        [{"id": cells[number].removesuffix(".0"), "name": cells[name]} for _, cells in rows[1:]]
    )


def _columns(rows: list[Row]) -> tuple[int, int] | None:
    """Finds the columns of the numbers and of the names, if every row fits the header."""
    if len(rows) < 2 or len({len(it.cells) for it in rows}) > 1:
        return None
    columns = {plain_heading(it) or "index": i for i, it in enumerate(rows[0].cells) if it or not i}
    keys = (*NAME_KEYS, *(key for key in columns if key.endswith("name")))
    name = next((columns[key] for key in keys if key in columns), None)
    number = next((columns[k] for k in NUMBER_KEYS if columns.get(k, name) != name), None)
    return None if name is None or number is None else (number, name)


def _numbered_lines(lines: list[str], where: object, classes: int | None) -> dict[int, str]:
    """Reads lines that each have a number. It is empty if those belong to the names: `5 euro`."""
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        matches = [it for line in lines if (it := pattern.fullmatch(line))]
        names = {int(it["number"]): _unquoted(it["name"]) for it in matches}
        stems = [it.casefold().removesuffix("s") for it in names.values() if it not in UNUSED]
        if 2 * len(names) <= len(lines) or (len(stems) > 1 and 2 * len(set(stems)) <= len(stems)):
            continue
        is_marked = pattern is NUMBER_FIRST and not any(map(_could_be_a_name, matches))
        is_dense = min(names) <= 1 and max(names) <= 1.5 * len(names) + 1
        if pattern is NUMBER_LAST and any(it["gap"] == " " for it in matches):
            is_dense = sorted(names) == list(range(len(lines)))
        if len(names) < len(lines):
            if is_marked or (is_dense and 0 in names):
                _refuse_odd_line(lines, pattern, where)
        elif is_marked or is_dense:
            return names
        elif pattern is NUMBER_FIRST and len(lines) != classes:
            if 0 in names or classes in (max(names), max(names) + 1):
                return names
            if classes is None:
                raise InputError(
                    f"In {where}, it is not clear whether the number in {lines[0]!r} is part of "
                    f"the name. Number the lines with a colon, from 0, as in '0: {lines[0]}'."
                )
    return {}


def _could_be_a_name(line: re.Match[str]) -> bool:
    """Whether a numbered line could be a whole name, such as `30 km/h`, `1,000 yen` or `16:9`."""
    return line["gap"] == " " or (len(line["gap"].strip()) == 1 and line["name"][0].isdigit())


def _refuse_odd_line(lines: list[str], pattern: re.Pattern[str], where: object) -> None:
    seen = set()
    for line in lines:
        match = pattern.fullmatch(line)
        if not match or int(match["number"]) in seen:
            raise InputError(
                f"{where} numbers its classes, but {line[:80]!r} has no number of its own. "
                "Give it one, or remove the line."
            )
        seen.add(int(match["number"]))


def _unquoted(name: str) -> str:
    """Removes a name's quotes, and the empty cells that a spreadsheet adds."""
    name = tidy(name).rstrip(",; ") or name
    is_quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return tidy(name[1:-1].replace('""', '"')) if is_quoted else name
