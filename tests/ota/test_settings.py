"""The keys and values of settings, what a server may not set, and what is never shown."""

import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_agent.link.enrolment import _new_key
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import MalformedError
from edgefleet_ota.settings.document import decrypt, encrypt
from edgefleet_ota.settings.keys import flatten, key_of, nest, path_of
from edgefleet_ota.settings.values import checked, shown

WORDS = st.text(st.characters(categories=("L", "N", "P", "S")) | st.just(" "), max_size=12)


@given(st.lists(WORDS, min_size=1, max_size=5))
def test_any_words_make_a_key_that_splits_into_them_again(path):
    assert path_of(key := key_of(path)) == tuple(path)
    assert flatten(nest({key: 1})) == {key: 1}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("host", "0.0.0.0", "not a setting that a server can give"),
        ("self_update", True, "not a setting that a server can give"),
        ("token_file", "/etc/shadow", "not a setting that a server can give"),
        ("hold", "threads", "not a setting that a server can give"),
        ("models.birds.topk", 1, "Did you mean top_k"),
        ("models.birds", 1, "is a table"),
        ("threads.many", 1, "no keys under it"),
        ("models.birds.score_threshold", 40, "<= 1.0"),
        ("models.birds.score_threshold", float("nan"), "score_threshold"),
        ("models.birds.top_k", "null", "cannot be null"),
        ("heartbeat", "2d", "from 0.1s to 1d"),
        ("a = 1\nb", 1, "is not a key"),
        ("a = 1 #", 1, "is not a key"),
        ('cameras."a b".max_fps', 1, "is not allowed"),
        ("cameras.door.options.protocol_whitelist", "file", "cannot give"),
        ("cameras.door.options.rtsp_flags", "listen", "cannot give"),
        ("cameras.door.options.listen", 1, "cannot give"),
        ("cameras.door.options.rtsp_transport", "udp", "cannot give"),
        *(
            ("cameras.door.source", it, "own agent.toml")
            for it in (
                *("/etc/passwd", "clip.mp4", "file:///etc/passwd", "concat:/a|/b", "pipe:0"),
                *("/dev/shm/clip.mp4", "/dev/v4l/by-id/../../../a", "/dev/video0/../sda"),
                *("tcp://0.0.0.0:9000?listen=1", "udp://0.0.0.0:9000", "cache:http://a/b"),
                *("rtsp://a/b listen=1", "http://a/\r\nHost: b"),
            )
        ),
    ],
)
def test_a_server_cannot_set(key, value, cause):
    with pytest.raises(InputError, match=cause):
        checked(key, value)


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("rtsp://admin:hunter2@cam:554/stream1", "rtsp://admin:***@cam:554/stream1"),
        ("rtsp://admin:hun@ter/2@cam/s", "rtsp://***@cam/s"),
        ("rtsp://hunter2@cam/s", "rtsp://***@cam/s"),
        ("http://cam/video?user=me&pwd=hunter2", "http://cam/video?user=***&pwd=***"),
        ("rtsp://cam/user=me&password=hunter2&c=1", "rtsp://cam/user=***&password=***&c=***"),
        ("rtsps://cam:7441/hunter2hunter2hunter2", "rtsps://cam:7441/***"),
        ("http://cam/video?pwd=hun@ter2", "http://cam/video?pwd=***"),
        ("/dev/video0", "/dev/video0"),
    ],
)
def test_no_password_is_shown(source, seen):
    assert shown("cameras.door.source", checked("cameras.door.source", source)) == seen


def test_secrets_open_with_the_devices_key_alone():
    own, other = _new_key(), _new_key()
    public = serialization.load_pem_private_key(own.encode(), None).public_key()
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    sealed = encrypt(
        {"proxy": "hunter2"}, public.public_bytes(serialization.Encoding.PEM, form).decode()
    )
    assert b"hunter2" not in sealed
    assert decrypt(sealed, own) == {"proxy": "hunter2"}
    for data, key in ((sealed, other), (sealed[:-1], own)):
        with pytest.raises(MalformedError):
            decrypt(data, key)
