"""Settings as one flat mapping, from dotted keys as TOML writes them to values."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from edgefleet_common.errors import InputError
from edgefleet_common.toml import parse_toml
from edgefleet_common.units import as_toml

MAX_KEY, MAX_DEPTH = 300, 6
TABLES = ("cameras", "capture", "models", "outputs", "secrets")  # Their next word is a name.

Value = bool | int | float | str | list[Any]
Flat = dict[str, Value]


def key_of(path: Iterable[str]) -> str:
    return ".".join(it if re.fullmatch(r"[\w-]+", it, re.ASCII) else as_toml(it) for it in path)


@lru_cache(maxsize=4096)
def path_of(key: str) -> tuple[str, ...]:
    """Splits a key. A word with a dot or a space in it stands in quotes."""
    advice = f'{key[:80]!r} is not a key. Write it as in models.birds.class_thresholds."sea gull".'
    if len(key) > MAX_KEY or not key.isprintable():
        raise InputError(advice)
    try:
        table: Any = parse_toml(f"{key} = [[]]", "The key")
    except InputError:
        raise InputError(advice) from None
    path = []
    while isinstance(table, dict) and len(table) == 1:
        ((word, table),) = table.items()
        path.append(word)
    if table != [[]]:
        raise InputError(advice)
    return tuple(path)


def flatten(table: Mapping[str, Any], above: tuple[str, ...] = ()) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for word, value in table.items():
        if isinstance(value, Mapping) and len(above) < MAX_DEPTH:
            flat |= flatten(value, (*above, word))
        else:
            flat[key_of((*above, word))] = value
    return flat


def nest(flat: Mapping[str, Value]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in flat.items():
        table, (*above, last) = root, path_of(key)
        for word in above:
            table = table.setdefault(word, {})
        table[last] = value
    return root


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    path = path_of(key)
    return any(path[: len(start)] == start for start in map(path_of, prefixes))


def part_of(key: str) -> str:
    """A key's camera, model or output, or else itself. A device takes such a part whole."""
    path = path_of(key)
    return key_of(path[: 2 if path[0] in TABLES else 1])


def by_part(flat: Mapping[str, Value]) -> dict[str, Flat]:
    parts: dict[str, Flat] = {}
    for key, value in flat.items():
        parts.setdefault(part_of(key), {})[key] = value
    return parts
