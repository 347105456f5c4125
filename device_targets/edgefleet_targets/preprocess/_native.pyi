from typing import Any

from numpy.typing import NDArray

from edgefleet_targets.preprocess.geometry import Filter

def kernels() -> tuple[str, ...]: ...
def run(
    kernel: str,
    planes: list[tuple[NDArray[Any], bytes, Filter, Filter]],
    matrix: NDArray[Any] | None,
    picks: bytes,
    table: NDArray[Any],
    pad: int,
    corner: tuple[int, int],
    planar: bool,
    out: NDArray[Any],
    /,
) -> None: ...
