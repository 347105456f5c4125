"""Finds a class by its name, among Edgefleet's own and those that plugins add by entry point."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Generic, TypeVar

from edgefleet_common.errors import UnavailableError

T = TypeVar("T")


@dataclass(frozen=True)
class Registry(Generic[T]):
    """Each class is imported on use. A plugin cannot replace a built-in one."""

    kind: str  # What its classes are, for messages and features.
    group: str  # Of entry points.
    builtin: Mapping[str, str]  # Each as MODULE:CLASS.

    def names(self) -> list[str]:
        return [*self.builtin, *sorted(entry_points(group=self.group).names - self.builtin.keys())]

    def find(self, name: str) -> type[T]:
        """Raises UnavailableError if it is not installed."""
        found: type[T] = (
            resolve_name(self.builtin[name]) if name in self.builtin else self._load(name)
        )
        return found

    def _load(self, name: str) -> type[T]:
        for entry in entry_points(group=self.group, name=name):
            try:
                found: type[T] = entry.load()
            except (ImportError, AttributeError) as error:
                raise UnavailableError(
                    f"The plugin with the {self.kind} {name!r} cannot be imported: {error}."
                ) from error
            return found
        raise UnavailableError(
            f"The {self.kind} {name!r} is not installed here. Install its plugin, "
            f"which must have an entry point in {self.group}."
        )
