"""Run where a wheel is installed: its extension must load and be right, with NEON on ARM."""

import platform
from importlib.metadata import distribution

import numpy as np

from edgefleet_targets.preprocess import Preprocessor, _native
from edgefleet_targets.runtimes import _native as operators
from edgefleet_targets.sound import _native as sound
from edgefleet_targets.tasks import _native as masks

installed = {str(it.locate()) for it in distribution("edgefleet").files}
assert _native.__file__ in installed, f"{_native.__file__} is not the wheel's."
for module in (operators, sound, masks):
    assert module.__file__ in installed, f"{module.__file__} is not the wheel's."

pixels = np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8)
expected = pixels.transpose(2, 0, 1)[None] / 255
np.testing.assert_allclose(Preprocessor(size=(48, 80))(pixels), expected, atol=1e-6)
assert platform.machine() != "aarch64" or "neon" in _native.kernels()
print(platform.machine(), *_native.kernels())
