"""Values as people type and read them at either end: durations, sizes and labels."""

import json
import re
from collections.abc import Iterable, Mapping

from edgefleet_common.errors import InputError

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_BYTES = _PREFIXES | {f"{prefix}b": factor for prefix, factor in _PREFIXES.items()}
FACTOR_GATES = ("latency", "memory", "detections", "counts")  # The others take a share.


def parse_seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a duration, such as 30s, 10m, 2h or 7d")


def parse_bytes(text: str) -> int:
    return int(_quantity(text, _BYTES, "a number of bytes, such as 50k, 200M or 1G"))


def parse_threshold(text: str) -> float | None:
    """Parses a number or a percentage. It gives None for a gate that is off."""
    if text.strip().lower() == "off":
        return None
    expected = "a threshold. Give a number, a percentage or off"
    return _quantity(text, {"": 1, "%": 0.01}, expected)


def parse_gate(name: str, text: str) -> float | None:
    """Parses a gate's threshold. For a factor, 40% could mean 1.4 or 0.4, so it is refused."""
    value = parse_threshold(text)
    if name in FACTOR_GATES and "%" in text and value is not None and value <= 1:
        raise InputError(
            f"The gate {name} takes a factor of the old release's, and {text.strip()} could mean "
            f"two. For that much more, write {1 + value:g}."
        )
    return value


def parse_pairs(items: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not key or not equals:
            raise InputError(f"{item!r} is not of the form key=value.")
        if pairs.setdefault(key, value) != value:
            raise InputError(f"{key} is given twice, with different values.")
    return pairs


def parse_choices(items: Iterable[str]) -> dict[str, list[str]]:
    """Parses pairs with several values, such as `region=eu,uk`."""
    return {key: [it.strip() for it in text.split(",")] for key, text in parse_pairs(items).items()}


def duration(seconds: float) -> str:
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    name, unit = next((it for it in units if seconds >= 2 * it[1]), ("s", 1))
    return f"{seconds / unit:.3g} {name}"


def printable(value: object) -> str:
    """Returns text without control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(value))


def as_cell(value: object) -> object:
    """Escapes a CSV cell that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value and not value[0].isalnum() else value


def _quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?|\.\d+) ?([a-z%]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise InputError(f"{text!r} is not {expected}.")
    return float(match[1]) * units[match[2]]


def as_toml(value: object) -> str:
    """Formats a setting's value as it would be typed in a spec."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(as_toml, value))}]"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False)
