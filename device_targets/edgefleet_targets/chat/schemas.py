"""Admits only JSON schemas that llama.cpp keeps to.

It passes over a rule that it does not know, and crashes on some that nothing can meet.
"""

import re
from typing import Any

from edgefleet_common.errors import InputError

_UNKEPT = (
    *("multipleOf", "uniqueItems", "contains", "not", "if", "propertyNames", "patternProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_NAMED = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}
_PIECE = re.compile(r"\[(?:\\.|[^]\\])*]|\\.")


def for_llama_cpp(schema: Any) -> Any:
    """The same schema, in the words that llama.cpp knows. Raises InputError if there are none."""
    if isinstance(schema, list):
        return list(map(for_llama_cpp, schema))
    if not isinstance(schema, dict):
        return schema
    _check_rules(schema)
    own = schema | {key: for_llama_cpp(schema[key]) for key in _NESTED if key in schema}
    for key in _NAMED:
        if isinstance(named := schema.get(key), dict):
            own[key] = {name: for_llama_cpp(it) for name, it in named.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        own["pattern"] = _plain_pattern(pattern)
    return own


def _check_rules(schema: dict[str, Any]) -> None:
    if key := next((it for it in _UNKEPT if schema.get(it)), None):
        raise InputError(f"llama.cpp cannot keep to `{key}` in a JSON schema. Leave it out.")
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    if "number" in kinds and (key := next((it for it in _BOUNDS if it in schema), None)):
        raise InputError(f"llama.cpp keeps to `{key}` only for an integer. Use one, or an enum.")
    numbers = {key: it for key, it in schema.items() if isinstance(it, int | float)}
    for strict, plain, step in ((_BOUNDS[1], _BOUNDS[0], 1), (_BOUNDS[3], _BOUNDS[2], -1)):
        if strict in numbers:
            numbers.setdefault(plain, numbers[strict] + step)
    for what in ("imum", "Length", "Items"):
        least, most = numbers.get(f"min{what}"), numbers.get(f"max{what}")
        if least is not None and most is not None and least > most:
            raise InputError(f"Nothing fits the JSON schema: its min{what} is past its max{what}.")
    if key := next((it for it in ("enum", "anyOf", "oneOf") if schema.get(it) == []), None):
        raise InputError(f"Nothing fits the JSON schema: its {key} is empty.")


def _plain_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InputError(f"A pattern of the JSON schema is not valid: {error}.") from error
    if "(?" in _PIECE.sub("x", pattern):
        raise InputError("llama.cpp cannot keep to a pattern with `(?`. Use plain groups.")

    def spelt_out(piece: re.Match[str]) -> str:
        inner = re.sub(r"\\.", lambda it: _in_a_class(it[0]), piece[0])
        return inner if piece[0].startswith("[") else f"[{inner}]"

    return _PIECE.sub(spelt_out, pattern)


def _in_a_class(escape: str) -> str:
    """Some builds take any string for a pattern that has an escape which they do not know."""
    if escape in _CLASSES:
        return _CLASSES[escape]
    if escape[1].isalnum() or not escape.isascii() or escape[1] in '"\\':
        raise InputError(f"llama.cpp cannot keep to {escape} in a pattern. List the characters.")
    return f"\\x{ord(escape[1]):02x}"
