import io
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_ota.delta.apply import apply_delta
from edgefleet_ota.delta.codecs import CODECS
from edgefleet_ota.delta.layout import MAGIC, MAX_PART_BYTES
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.manifest import TensorSpan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("delta")


def _file(path, tensors, filler=b"header"):
    data, spans = bytearray(), []
    for name, value in tensors.items():
        data += filler
        spans.append(TensorSpan(name, len(data), value.nbytes, value.dtype.name, value.shape))
        data += value.tobytes()
    path.write_bytes(data + filler)
    return ModelFile(path, spans)


def _applied(delta, old, size):
    with ExitStack() as stack:
        base, out = stack.enter_context(old.path.open("rb")) if old else None, io.BytesIO()
        apply_delta(io.BytesIO(delta), base, out, size)
    return out.getvalue()


def _round_trip(new, old):
    make_delta(new, old, delta := io.BytesIO())
    assert _applied(delta.getvalue(), old, new.path.stat().st_size) == new.path.read_bytes()
    return delta.getvalue()


def _weights(seed, shape=(64, 4096)):
    return np.random.default_rng(seed).normal(0, 30, shape).clip(-127, 127)


def _entropy_bytes(values):
    shares = np.unique(values, return_counts=True)[1] / values.size
    return -(shares * np.log2(shares)).sum() * values.size / 8


@pytest.mark.parametrize("smaller", [30, 100, 3000])
def test_a_fine_tune_costs_little_more_than_the_entropy_of_its_residuals(folder, smaller):
    before = _weights(0, (256, 4800))
    old, new = (
        np.rint(it).astype(np.int8) for it in (before, before + _weights(1, before.shape) / smaller)
    )
    delta = _round_trip(
        _file(folder / "new", {"w": new}, b"moved"), _file(folder / "old", {"w": old})
    )
    assert len(delta) < 1.15 * _entropy_bytes(new - old)


def test_floats_on_an_int8_grid_travel_at_int8_size(folder):
    steps = np.rint(_weights(0)).astype(np.float32)
    steps[:, 0] = 127
    weights = steps * np.random.default_rng(1).uniform(1e-4, 1e-2, (64, 1)).astype(np.float32)
    assert len(_round_trip(_file(folder / "new", {"w": weights}), None)) < weights.size


def test_an_unrelated_base_costs_no_more_than_none(folder):
    new, old = (_file(folder / str(n), {"w": _weights(n).astype(np.int8)}) for n in (1, 2))
    assert len(_round_trip(new, old)) <= len(_round_trip(new, None)) + 32


_SPANS = st.lists(
    st.builds(
        TensorSpan,
        name=st.sampled_from("ab"),
        offset=st.integers(0, 3000),
        length=st.sampled_from([0, 1024, 1025, 2048, 10**6]),
        dtype=st.sampled_from(["int8", "float32", "float16", "int64", "odd"]),
        shape=st.sampled_from([(), (0,), (4, 64), (3,), (-1,)]),
    ),
    max_size=4,
)


@given(st.integers(0, 99), st.integers(0, 6000), st.integers(0, 6000), _SPANS, _SPANS)
def test_any_files_with_any_maps_round_trip(folder, seed, new_size, old_size, new_map, old_map):
    noise = np.random.default_rng(seed).bytes(6000 + seed)
    (folder / "new").write_bytes(noise[:new_size])
    (folder / "old").write_bytes(noise[seed % 3 :][:old_size])
    _round_trip(ModelFile(folder / "new", new_map), ModelFile(folder / "old", old_map))


@pytest.mark.parametrize(
    ("codec", "unit"),
    [
        ("residuals", 1),
        ("residuals", 2),
        ("residuals", 4),
        ("residuals", 8),
        ("planes", 4),
        ("grid", 4),
    ],
)
@given(st.binary(min_size=32, max_size=32), st.binary(min_size=32, max_size=32))
def test_each_codec_is_lossless_on_any_bytes(codec, unit, new, old):
    coder = CODECS[codec]
    assert coder.decode(coder.encode(new, old, unit), old, unit, len(new)) == new


@pytest.fixture(scope="module")
def honest(folder):
    tensors = {
        "a": _weights(0, (4, 512)).astype(np.int8),
        "b": np.rint(_weights(1, (4, 128))).astype("f4"),
    }
    old = _file(folder / "honest-old", tensors)
    new = _file(folder / "honest-new", {name: it + 1 for name, it in tensors.items()}, b"other")
    return _round_trip(new, old), old, new.path.stat().st_size


@given(st.data())
def test_a_damaged_delta_is_refused_or_makes_a_file_of_the_right_size(honest, data):
    delta, old, size = honest
    damaged = bytearray(delta)
    for at in data.draw(st.lists(st.integers(0, len(delta) - 1), min_size=1, max_size=4)):
        damaged[at] = data.draw(st.integers(0, 255))
    with suppress(TamperedError):
        assert len(_applied(bytes(damaged), old, size)) <= size


def test_a_delta_that_is_cut_short_is_refused(honest):
    delta, old, size = honest
    for length in range(0, len(delta), 7):
        with pytest.raises(TamperedError):
            _applied(delta[:length], old, size)


@pytest.mark.parametrize(
    ("spans", "size", "complaint"),
    [
        ("[[0,10]]", 10, "larger than its part"),
        ("[[0,11]]", 10, "more than the file"),
        ("[[999999,10]]", 10, "outside the file"),
        (f"[[0,{MAX_PART_BYTES + 1}]]", 2**40, "too large"),
    ],
)
def test_a_delta_cannot_expand_without_limit(spans, size, complaint):
    bomb = zstandard.compress(bytes(50 * 2**20))
    header = f'["zstd",1,{len(bomb)},{spans},[]]'.encode()
    with pytest.raises(TamperedError, match=complaint):
        _applied(MAGIC + len(header).to_bytes(4, "big") + header + bomb, None, size)
