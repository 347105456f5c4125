"""Descriptions of a model's inputs and outputs that need no runtime.

NumPy is imported on use, because the agent's main process reads these and must stay small.
"""

from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from numpy.typing import NDArray

Tensors = dict[str, "NDArray[Any]"]


class Quantisation(msgspec.Struct, frozen=True):
    """real = (stored - zero_point) * scale"""

    scale: float
    zero_point: int


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    shape: tuple[int, ...]  # -1 marks an open dimension.
    dtype: str  # As NumPy spells it.
    quantisation: Quantisation | None = None

    def __str__(self) -> str:
        shape = ", ".join("?" if size < 0 else str(size) for size in self.shape)
        return f"{self.name!r} ({self.dtype} [{shape}])"

    @property
    def least_shape(self) -> tuple[int, ...]:
        return tuple(1 if size < 0 else size for size in self.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (-1, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    def to_real(self, stored: "NDArray[Any]") -> "NDArray[Any]":
        import numpy as np

        if self.quantisation is None:
            return stored
        levels = stored.astype(np.float32) - self.quantisation.zero_point
        return levels * np.float32(self.quantisation.scale)

    def from_real(self, real: "NDArray[Any]") -> "NDArray[Any]":
        import numpy as np

        if self.quantisation is not None:
            limits = np.iinfo(self.dtype)
            levels = np.rint(real / self.quantisation.scale) + self.quantisation.zero_point
            real = levels.clip(limits.min, limits.max)
        return np.asarray(real, self.dtype, order="C")


def relative_error(wanted: "NDArray[Any]", got: "NDArray[Any]") -> float:
    import numpy as np

    exact = wanted.astype(np.float64)
    return float(np.linalg.norm(exact - got) / (np.linalg.norm(exact) + 1e-6))
