import hashlib
import io
import random

import pytest
from cryptography.cobblestone import Cobblestone256Decryptor
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_common.encryption import (
    MAGIC,
    DecryptionError,
    decrypt,
    decrypting,
    encrypt,
    encrypting,
    new_key,
    plain_size,
    read_header,
)
from edgefleet_common.key_wrapping import (
    WrongPassphraseError,
    unwrap_with,
    unwrap_with_passphrase,
    wrap_for,
    wrap_with_passphrase,
)

KEY = new_key()
CHUNK = 2**14


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 5 * CHUNK, 2**21 + 7])
def test_any_part_reads_back_as_the_library_reads_it(size):
    dice = random.Random(size)
    data = dice.randbytes(size)
    stored = encrypt(data, KEY, b"header")
    library = Cobblestone256Decryptor(KEY, hashlib.sha256(b"header").digest())
    assert library.update(stored[len(MAGIC) + 10 :]) + library.finalize() == data
    assert (decrypt(stored, KEY), plain_size(len(stored), 6)) == (data, size)
    reader = decrypting(io.BytesIO(stored), KEY)
    assert reader.seek(0, io.SEEK_END) == size
    for _ in range(20):
        start, length = dice.randrange(size + 9), dice.randrange(9 * CHUNK)
        reader.seek(start)
        assert reader.read(length) == data[start : start + length]


def test_no_change_cut_or_addition_goes_unnoticed():
    stored = encrypt(bytes(2 * CHUNK + 5), KEY, b"header")
    start = len(stored) - 2 * (CHUNK + 16) - 21
    edges = [start + n * (CHUNK + 16) + step for n in (1, 2) for step in range(-17, 18)]
    for at in (*range(start + 20), *edges, len(stored) - 1):
        with pytest.raises(DecryptionError):
            decrypt(stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :], KEY)
        with pytest.raises(DecryptionError):
            decrypting(io.BytesIO(stored[:at]), KEY)
    first, second = (stored[start + n * (CHUNK + 16) :][: CHUNK + 16] for n in (0, 1))
    for changed in (stored + b"\0", stored[:start] + second + first + stored[-21:]):
        with pytest.raises(DecryptionError):
            decrypt(changed, KEY)
    with pytest.raises(DecryptionError, match="another key"):
        decrypt(stored, new_key())


def test_a_write_that_fails_does_not_pass_for_a_shorter_file():
    out = io.BytesIO()

    def write():
        with encrypting(out, KEY) as plain:
            plain.write(bytes(CHUNK + 1))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    with pytest.raises(DecryptionError, match="cut short"):
        decrypt(out.getvalue(), KEY)


def test_a_header_is_read_without_the_key():
    assert read_header(io.BytesIO(encrypt(b"x", KEY, b"for you"))) == b"for you"
    assert read_header(io.BytesIO(b"PK plain")) is None


def test_a_passphrase_opens_a_key_however_its_accents_were_typed():
    wrapped = wrap_with_passphrase(KEY, "un caf\u00e9")
    assert unwrap_with_passphrase(wrapped, "un\u00a0cafe\u0301") == KEY
    with pytest.raises(WrongPassphraseError):
        unwrap_with_passphrase(wrapped, "un cafe")
    with pytest.raises(DecryptionError, match="damaged"):
        unwrap_with_passphrase(wrapped[:5], "caf\u00e9")


def test_a_key_unwraps_only_for_its_holder_and_purpose():
    mine, other = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    wrapped = wrap_for(KEY, mine.public_key(), b"bundle")
    assert unwrap_with(wrapped, mine, b"bundle") == KEY
    for attempt in [(wrapped, other, b"bundle"), (wrapped, mine, b"x"), (b"?", mine, b"bundle")]:
        with pytest.raises(DecryptionError):
            unwrap_with(*attempt)
