import pytest

from edgefleet_common.durable import overwriting_old, write_durably
from edgefleet_common.errors import InputError
from edgefleet_common.passphrases import read_passphrase

TEXT = "sésame ouvre-toi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \r\n\r\n"])
def test_a_file_gives_the_same_passphrase_however_it_was_saved(tmp_path, encoding, ending):
    (file := tmp_path / "passphrase").write_bytes((TEXT + ending).encode(encoding))
    assert read_passphrase(file) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b"x" * 5000, "4096 bytes"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "latin-1", "utf-16", "long", "missing"],
)
def test_a_file_without_a_passphrase_is_refused(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "passphrase").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_passphrase(tmp_path / "passphrase")


@pytest.mark.parametrize("is_linked", [False, True])
def test_old_content_is_overwritten_unless_a_copy_shares_it(tmp_path, is_linked):
    (path := tmp_path / "key").write_bytes(b"plain")
    if is_linked:
        (tmp_path / "copy").hardlink_to(path)
    with path.open("rb") as old:
        with overwriting_old(path):
            write_durably(path, b"locked")
        assert (path.read_bytes(), old.read()) == (b"locked", b"plain" if is_linked else bytes(5))
