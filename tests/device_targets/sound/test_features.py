"""Features against those that `python -m benchmarks.sound record` took from each library."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.sound_peers import CASES
from edgefleet_targets.sound import _native
from edgefleet_targets.sound.features import Features
from edgefleet_targets.sound.spec import AudioSpec
from tests.builder.environments import run
from tests.support import sounds

NATIVE = Path(_native.__file__).with_name("native")
CHECK = [NATIVE / "mel.c", Path(__file__).with_name("mel_check.c"), "-lm", f"-I{NATIVE}"]
CHECK += ["-std=c11", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-fno-math-errno"]
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.mark.parametrize(("library", "case"), [(it, name) for it in CASES for name in CASES[it]])
def test_features_match_the_librarys(library, case):
    theirs, samples = np.load(sounds.RECORDED)[f"{library}-{case}"], sounds.signal()
    ours = Features(sounds.audio_of(library, CASES[library][case], samples.size))(samples)
    assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
    assert np.abs(ours - theirs).max() < 1e-4 * np.ptp(theirs)


def test_a_waveform_is_normalised_by_its_own_window():
    def values(**keys):
        return Features(AudioSpec(sample_rate=8000, length=4000, **keys))(sounds.signal() + 0.1)

    standard = values(normalize="standard")
    assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=1e-4)
    assert values(normalize="peak", std=(0.5,)).max() == 2


@pytest.mark.parametrize(
    ("place", "wrong", "complaint"),
    [
        (0, np.zeros(11, "f"), "outside the samples"),
        (0, np.zeros(12), "wrong rank, type"),
        (1, 0, "outside the samples"),
        (2, (np.ones(9, "f"), np.ones((8, 2), "f"), True), "does not fit the FFT"),
        (3, (np.array([4], "i"), np.array([2], "i"), np.ones(2, "f")), "outside the bins"),
        (3, (np.array([0], "i"), np.array([3], "i"), np.ones(2, "f")), "or the weights"),
        (5, np.ones((1, 2), "f"), "number of rows"),
        (6, np.zeros((2, 2), "f"), "number of rows"),
    ],
)
def test_the_binding_refuses_what_would_leave_a_buffer(place, wrong, complaint):
    fft = np.ones(8, "f"), np.ones((8, 2), "f"), True
    bands = np.array([3], "i"), np.array([2], "i"), np.ones(2, "f")
    given = [np.zeros(12, "f"), 4, fft, bands, (1, 0, 1, 0, False), None, np.zeros((1, 2), "f")]
    _native.mel(*given)
    given[place] = wrong
    with pytest.raises(ValueError, match=complaint):
        _native.mel(*given)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    library = shutil.which("gcc") and run("gcc", "-print-file-name=libasan.so").strip()
    if library and Path(library).is_file():
        run("gcc", *CHECK, *SANITIZE, "-o", check := tmp_path_factory.mktemp("mel") / "check")
        return run(check)
    return None


def test_the_kernel_agrees_with_a_plain_transform_under_sanitizers(require, sanitized):
    assert require(sanitized, "gcc and its sanitizer libraries").startswith("agrees")


@pytest.mark.slow
def test_an_arm_processor_gives_the_same_bits(require, sanitized, tmp_path):
    compiler = require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    qemu = require(shutil.which("qemu-aarch64"), "qemu-user")
    run(compiler, *CHECK, "-O3", "-static", "-o", tmp_path / "check")
    assert run(qemu, "-cpu", "cortex-a53", tmp_path / "check") == require(sanitized, "gcc")
