"""How rows of readings reach a model, as data. Reading it needs no NumPy."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec

MAX_COLUMNS, MAX_WINDOW = 4096, 100_000
USUAL_DEVIATIONS = 2
OTHER_SPREAD = 8  # As a multiple. Days and sites differ by less, and units by more.


class Usual(msgspec.Struct, frozen=True, array_like=True):
    """The mean and the deviation of a quantity in the calibration data, rounded."""

    centre: float
    spread: float  # 0 for a constant.

    def __str__(self) -> str:
        reach = USUAL_DEVIATIONS * self.spread
        return f"{self.centre - reach:.6g} to {self.centre + reach:.6g}"

    def is_unlike(self, other: "Usual") -> bool:
        """Whether the two are more likely in other units than from other days."""
        low, high = sorted((self.spread, other.spread))
        is_apart = abs(self.centre - other.centre) > USUAL_DEVIATIONS * (low + high)
        return low > 0 and (is_apart or high > OTHER_SPREAD * low)


class RowsSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The `[rows]` table of a spec. The model's inputs take the columns in order."""

    columns: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_COLUMNS)]
    window: Annotated[int, msgspec.Meta(ge=1, le=MAX_WINDOW)] = 1  # Rows, the oldest first.
    layout: Literal["rows-first", "columns-first"] = "rows-first"
    mean: tuple[float, ...] = (0.0,)  # One for all columns, or one each.
    std: tuple[float, ...] = (1.0,)
    usual: tuple[Usual, ...] = ()  # Of each column, if the build had data.

    def __post_init__(self) -> None:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("two columns have the same name")
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, len(self.columns)):
                raise ValueError(f"{key} has {len(values)} values for {len(self.columns)} columns")
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise ValueError("mean must be finite numbers, and std above zero")
        if self.usual and len(self.usual) != len(self.columns):
            raise ValueError("usual needs an entry for each column")

    @property
    def scalings(self) -> list[Usual]:
        """The `mean` and `std` of each column."""
        means, deviations = (it * (len(self.columns) // len(it)) for it in (self.mean, self.std))
        return list(map(Usual, means, deviations))


def plain_name(name: str) -> str:
    """A name without its case and punctuation. skl2onnx turns `temp (C)` into `temp__C_`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def find_name(wanted: str, given: Iterable[str]) -> str | None:
    """Finds a column by its name, or else the only one that is spelt nearly so."""
    if wanted in (names := list(given)):
        return wanted
    alike = [it for it in names if plain_name(it) == plain_name(wanted) != ""]
    return alike[0] if len(alike) == 1 else None


def find_names(wanted: Sequence[str], given: Iterable[str]) -> list[str | None]:
    """As `find_name` for each. A name that one column has exactly is not taken for another."""
    names = set(given)
    others = names.difference(wanted)
    return [it if it in names else find_name(it, others) for it in wanted]
