"""Reads TOML that a person wrote, where an unknown key is a mistake and not a later format."""

import difflib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from edgefleet_common.errors import InputError, TooLargeError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T", bound=msgspec.Struct)

MAX_BYTES = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TooLargeError(f"{path} is past the limit of 1 MiB. Is it a TOML file?")
        return parse_toml(path.read_text("utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def parse_toml(text: str, what: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{what} is not valid TOML: {error}.") from error


def convert_table(table: dict[str, Any], kind: type[T], path: Path, prefix: str = "") -> T:
    _refuse_unknown_keys(table, kind, path, prefix)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", f"`{prefix}").replace("Object missing", "Missing the")
        raise InputError(f"{path}: {problem}.") from error


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."


def _refuse_unknown_keys(table: dict[str, Any], kind: type[T], path: Path, prefix: str) -> None:
    inner = _fields(kind)
    for key, value in table.items():
        if key not in inner:
            homes = [name for name, home in inner.items() if home and key in _fields(home)]
            advice = f"Move it under [{homes[0]}]." if homes else suggestion(key, inner)
            raise InputError(f"{path} has the unknown key {prefix}{key}. {advice}")
        if isinstance(value, dict) and (struct := inner[key]):
            by_name = get_origin(get_type_hints(kind)[key]) is dict
            tables = (
                {f"{key}.{name}": it for name, it in value.items()} if by_name else {key: value}
            )
            for place, it in tables.items():
                if isinstance(it, dict):
                    _refuse_unknown_keys(it, struct, path, f"{prefix}{place}.")


def _fields(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Returns each key of a struct, with its own struct if it is a table."""
    return {
        field.name: next(
            (t for t in (field.type, *get_args(field.type)) if hasattr(t, "__struct_fields__")),
            None,
        )
        for field in msgspec.structs.fields(kind)
    }
