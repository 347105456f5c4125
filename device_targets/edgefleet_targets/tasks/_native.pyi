from typing import Any

from numpy.typing import NDArray

def best_classes(scores: NDArray[Any], out: NDArray[Any], /) -> bool: ...
def upscale(
    best: NDArray[Any],
    scores: NDArray[Any] | None,
    steps: tuple[int, int],
    step: int,
    y: tuple[int, int, float, float],
    x: tuple[int, int, float, float],
    size: tuple[int, int],
    /,
) -> bytes: ...
def encode(edges: NDArray[Any], pixels: int, /) -> str: ...
