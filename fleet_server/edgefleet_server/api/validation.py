"""Says in plain words what is wrong with a request that its model has refused. No I/O."""

from collections.abc import Mapping
from typing import Any

from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE

DIGEST_PATTERN = r"^[0-9a-f]{64}$"
USER_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._+'@-]{0,253}$"

_PATTERNS = {
    f"^{NAME_PATTERN}$": f"must have {NAME_RULE}",
    USER_PATTERN: "must be an email address, or one word of letters, digits and . _ + -",
    DIGEST_PATTERN: "must be a SHA-256 hash, as 64 hexadecimal digits in lower case",
}
# Those whose names do not say it well. A unit in a name goes after the number instead.
_FIELDS = {
    "bytes_per_second": "bandwidth cap",
    "expires_in_seconds": "lifetime",
    "soak_seconds": "soak time",
    "trial_seconds": "trial",
    "latency_ms": "latency limit",
    "memory_bytes": "memory limit",
    "min_samples": "number of requests needed",
    "min_labels": "number of labels needed",
    "min_agreement": "shadow agreement",
    "max_downloads": "number of downloads at once",
    "uses": "number of devices",
    "select": "choice of labels",
    "q": "search",
    "ids": "selection",
    "timezone": "time zone",
    "rollout_id": "rollout's number",
    "sha256": "file's name",
}
_UNITS = {
    "bytes_per_second": " bytes a second",
    "seconds": " seconds",
    "ms": " ms",
    "bytes": " bytes",
}
_FAULTS = {
    "missing": "is missing",
    "greater_than": "must be more than {gt}{unit}",
    "greater_than_equal": "must be at least {ge}{unit}",
    "less_than": "must be less than {lt}{unit}",
    "less_than_equal": "must be at most {le}{unit}",
    "string_too_short": "must have at least {min_length} characters",
    "string_too_long": "may have at most {max_length} characters",
    "too_short": "must not be empty",
    "too_long": "may have at most {max_length} items",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "finite_number": "must be a number",
    "json_invalid": "is not valid JSON",
}
# By the start of the fault's name.
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text"}
_KINDS |= {"list": "a list", "dict": "a JSON object", "model": "a JSON object"}


def in_words(fault: Mapping[str, Any], place: tuple[int | str, ...]) -> str:
    """Turns one of pydantic's errors into a sentence. `place` is the fields and keys above it."""
    names = [it for it in place if isinstance(it, str) and "[" not in it]
    field, kind = names[-1] if names else "request", fault["type"]
    if kind == "extra_forbidden":
        return f"This request takes no field named {'.'.join(names)!r}."
    subject = f"The {_FIELDS.get(field) or field.replace('_', ' ')}"
    if "[key]" in place:
        subject = f"The name {field!r}"
    elif len(names) > 1 and names[-2] == "gates":
        subject = f"The threshold of the gate {field}"
    limits = {name: _shown(it) for name, it in fault.get("ctx", {}).items()}
    unit = next((it for ending, it in _UNITS.items() if field.endswith(ending)), "")
    if kind == "string_pattern_mismatch":
        return f"{subject} {_PATTERNS.get(limits['pattern'], 'is not allowed')}."
    if kind in _FAULTS:
        return f"{subject} {_FAULTS[kind].format(**limits, unit=unit)}."
    wanted = _KINDS.get(kind.partition("_")[0])
    return f"{subject} must be {wanted}." if wanted else f"{subject} is not allowed."


def _shown(limit: object) -> str:
    if isinstance(limit, int | float):
        return f"{limit:,}".removesuffix(".0")
    return str(limit).replace("'', ", "").replace("'", "") if "' or '" in str(limit) else str(limit)
