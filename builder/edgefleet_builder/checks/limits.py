"""Holds a model's files to the limits in a target's profile."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from edgefleet_builder.checks.tensorrt import tensorrt_violations
from edgefleet_builder.formats import Contents, file_format
from edgefleet_targets.profiles import Limits


def violations(files: Sequence[Path], limits: Limits) -> list[str]:
    contents = file_format(files[0]).describe(files[0])
    found = [*_operators(contents, limits), *_versions(contents, limits)]
    if limits.static_shapes:
        found += [f"The input {name!r} has an open dimension." for name in contents.open_inputs]
    needed = (sum(file.stat().st_size for file in files) + contents.working_bytes) / 2**20
    if limits.memory_mb is not None and needed > limits.memory_mb:
        found.append(f"The model needs {needed:.1f} MB, and the target has {limits.memory_mb} MB.")
    if limits.tensorrt_qdq:
        found += tensorrt_violations(files[0])
    return found


def _operators(contents: Contents, limits: Limits) -> Iterator[str]:
    for operator, node in contents.operators.items():
        allowed, denied = (
            any(fnmatchcase(operator, pattern) for pattern in patterns)
            for patterns in (limits.operators, limits.unsupported_operators)
        )
        if denied or not allowed:
            yield f"The target cannot run the operator {operator}, at the node {node!r}."


def _versions(contents: Contents, limits: Limits) -> Iterator[str]:
    for what, used, most in (
        ("opset", contents.opset, limits.opset),
        ("IR version", contents.ir_version, limits.ir_version),
    ):
        if used and most and used > most:
            yield f"The model has {what} {used}, and the target reads up to {most}."
