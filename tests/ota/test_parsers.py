"""Whatever arrives, a parser gives a value or one of our errors."""

import io
import json
import zipfile
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_common import units
from edgefleet_common.encryption import encrypt, new_key
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota import topics
from edgefleet_ota.assignment import Assignment, Choice, Order
from edgefleet_ota.bundle import (
    DeviceEntry,
    Index,
    check_validity,
    header_for,
    open_bundle,
    write_bundle,
)
from edgefleet_ota.enrolment import JoinToken, parse_join_token
from edgefleet_ota.errors import MalformedError, RejectedError, TamperedError, UnsupportedError
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import Manifest, parse_manifest
from edgefleet_ota.messages import Desired, ModelStatus, Status
from edgefleet_ota.telemetry import Batch, Record, bucket_of, percentile
from edgefleet_ota.transfer.chunks import Chunk, Fetch, Outcome, parse_chunk
from edgefleet_ota.transfer.source import read_all
from edgefleet_ota.trust.envelope import Validity
from edgefleet_server.trust import certificates
from tests.support.releases import make_release

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=6,
)
MESSAGES = [
    Status(
        instance="a",
        connection="b",
        counter=1,
        heartbeat_seconds=30,
        serial=(1, 2),
        root=(1, "c"),
        hello_digest="d",
        models={"m": ModelStatus("steady")},
    ),
    Desired(root_version=1),
    Assignment(device="d", serial=(1, 2), models={"m": Order(1, "2", (Choice("cpu", "0" * 64),))}),
    Fetch(1, "file/x", 0),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda it: type(it).__name__)
class TestMessages:
    @given(data=st.data())
    def test_any_field_may_hold_anything(self, message, data):
        document = json.loads(msgspec.json.encode(message))
        document[data.draw(st.sampled_from(sorted(document)))] = data.draw(JSON)
        with suppress(RejectedError):
            assert isinstance(
                decode(json.dumps(document).encode(), type(message), "it"), type(message)
            )

    @given(noise=st.binary(max_size=40), at=st.integers(0, 30))
    def test_noise_is_refused(self, message, noise, at):
        with pytest.raises(MalformedError):
            decode(msgspec.json.encode(message)[:at] + b"\xff" + noise, type(message), "it")

    def test_unknown_fields_are_ignored_and_unknown_needs_are_not(self, message):
        def with_fields(**more):
            document = json.loads(msgspec.json.encode(message)) | more
            return decode(json.dumps(document).encode(), type(message), "it")

        assert with_fields(later={"a": 1}) == message
        for more in ({"format": 2}, {"requires": ["teleportation"]}):
            with pytest.raises(UnsupportedError, match="Upgrade"):
                with_fields(**more)


def test_deep_nesting_is_refused():
    with pytest.raises(MalformedError):
        decode(b'{"x":' + b"[" * 100_000, Batch, "it")


def test_a_record_of_a_later_kind_passes_through():
    batch = Batch((Record("a", 1, msgspec.Raw(b'{"type":"later"}')),))
    assert decode(msgspec.json.encode(batch), Batch, "it") == batch


@given(st.binary(max_size=64), st.integers(0, 200), st.integers(1, 255))
def test_any_changed_byte_of_a_chunk_is_noticed(data, at, flip):
    chunk = Chunk(Outcome.FOUND, 7, 0, len(data), data)
    payload = bytearray(chunk.encode())
    assert parse_chunk(bytes(payload)) == chunk
    payload[at % len(payload)] ^= flip
    with pytest.raises(MalformedError):
        parse_chunk(bytes(payload))


@pytest.mark.parametrize(
    "path", ["../x", "/etc/x", "a/../../x", "a//b", ".hidden", "a\n", "cpu", ""]
)
def test_a_manifest_cannot_name_a_path_outside_its_folder(tmp_path, path):
    document = json.loads((make_release(tmp_path, "1") / "cpu/manifest.json").read_bytes())
    assert isinstance(parse_manifest(json.dumps(document).encode()), Manifest)
    document["labels"]["path"] = path
    with pytest.raises(MalformedError):
        parse_manifest(json.dumps(document).encode())


@pytest.fixture(scope="module", params=["plain", "encrypted"])
def bundle(tmp_path_factory, request):
    objects = {"file/a": b"content" * 9, "../../escape": b"x"}
    write_bundle(out := io.BytesIO(), Index("m", "1", {}), {"d": DeviceEntry({})}, objects)
    data, key, own = out.getvalue(), new_key(), certificates.new_key()
    if request.param == "encrypted":
        data = encrypt(data, key, header_for(key, {"d": certificates.public_pem(own.public_key())}))
    path = tmp_path_factory.mktemp("bundle") / "inner" / "bundle"
    return data, path, certificates.private_pem(own).decode()


@given(st.data())
def test_a_damaged_bundle_is_refused_or_reads_true_and_writes_nothing(bundle, data):
    content, path = bytearray(bundle[0]), bundle[1]
    for at in data.draw(st.lists(st.integers(0, len(content) - 1), max_size=6)):
        content[at] = data.draw(st.integers(0, 255))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    with suppress(EdgefleetError), open_bundle(path, "d", bundle[2]) as opened:
        opened.entry_for("d")
        assert read_all(opened, "file/a", 1000) == b"content" * 9
    assert [it for it in path.parent.parent.rglob("*") if it.is_file()] == [path]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_bundle_cannot_expand_without_limit(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "bomb", "w", method) as archive:
        archive.writestr("index", b" " * 2**24)
    with pytest.raises(TamperedError), open_bundle(tmp_path / "bomb", "d", ""):
        pass


def test_a_signed_time_expires_a_bundle_whatever_the_clock_says():
    validity = Validity(issued=10**9, expires=10**9 + 1000)
    for unbelievable in (0, 2 * 10**9):
        check_validity(validity, signed_time=10**9, clock=unbelievable)
        with pytest.raises(RejectedError):
            check_validity(validity, signed_time=10**9 + 1001, clock=unbelievable)


def test_a_join_token_survives_wrapping_and_says_when_it_is_cut():
    token = JoinToken("https://example.org:1", "secret", "a" * 64, 1, "b" * 64)
    text = token.encode()
    assert parse_join_token(f" {text[:70]}\r\n  {text[70:]}\n") == token
    for broken in (text[:-9], "", "é", "efj1.!!"):
        with pytest.raises(InputError, match="not a whole join token"):
            parse_join_token(broken)


@given(st.text(max_size=20))
def test_only_an_issued_id_fits_in_a_topic(text):
    for channel in topics.Channel:
        assert topics.parse_topic(topics.topic("0" * 16, channel)) == ("0" * 16, channel)
        assert topics.parse_topic(topics.topic(f"+{text}", channel)) is None


@given(st.lists(st.floats(0.01, 1e5), min_size=1, max_size=50))
def test_a_percentile_is_right_to_five_per_cent(times):
    buckets = [bucket_of(it) for it in times]
    assert percentile({it: buckets.count(it) for it in buckets}, 1) == pytest.approx(
        max(times), 0.05
    )


def test_units_as_people_type_them():
    assert [units.parse_seconds(it) for it in ("90", "1.5m", " 2 H ", "10min")] == [
        90,
        90,
        7200,
        600,
    ]
    assert [units.parse_bytes(it) for it in ("50k", "2 MB", "1GiB")] == [50_000, 2 * 10**6, 2**30]
    assert units.parse_pairs([" a = b=c "]) == {"a": "b=c"}
    for wrong in ("", "-1s", "nan", "1e9", "ten"):
        with pytest.raises(InputError, match="is not a duration"):
            units.parse_seconds(wrong)
