"""Runs the encoder once for each window, and the decoder once for each token."""

from collections.abc import Sequence

import numpy as np

from edgefleet_targets.runtimes import Runtime
from edgefleet_targets.sound.features import Samples
from edgefleet_targets.tasks import require_finite
from edgefleet_targets.tasks.transcription import LOGITS
from edgefleet_targets.tensors import Tensors

FEATURES, TOKENS, POSITIONS, MASK = "features", "tokens", "positions", "mask"
PAST, PRESENT = "past.", "present."  # How the names of the cache begin, going in and coming out.


class Decoding:
    """One text about one window. It keeps the keys and values of the tokens so far."""

    def __init__(self, decoder: Runtime, encoded: Tensors) -> None:
        self._decoder, self._encoded, self.length = decoder, encoded, 0
        self._cache: Tensors = {
            it.name: np.zeros([max(size, 0) for size in it.shape], np.float32)
            for it in decoder.inputs
            if it.name.startswith(PAST)
        }

    def add(self, tokens: Sequence[int]) -> Samples:
        """Gives the scores for the token after these."""
        positions = np.arange(self.length, length := self.length + len(tokens), dtype=np.int64)
        mask = np.where(np.arange(length) > positions[:, None], -1e9, 0).astype(np.float32)
        given: Tensors = {TOKENS: np.array(tokens, np.int64), POSITIONS: positions, MASK: mask}
        outputs = self._decoder.infer(given | self._encoded | self._cache)
        require_finite({LOGITS: (logits := outputs.pop(LOGITS))})
        self._cache = {PAST + name.removeprefix(PRESENT): it for name, it in outputs.items()}
        self.length = length
        return logits.ravel()
