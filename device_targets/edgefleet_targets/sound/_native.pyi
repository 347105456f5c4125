from typing import Any

from numpy.typing import NDArray

def mel(
    samples: NDArray[Any],
    hop: int,
    fft: tuple[NDArray[Any], NDArray[Any], bool],
    bands: tuple[NDArray[Any], NDArray[Any], NDArray[Any]],
    log: tuple[float, float, float, float, bool],
    dct: NDArray[Any] | None,
    out: NDArray[Any],
    wide: bool = True,
    /,
) -> None: ...
