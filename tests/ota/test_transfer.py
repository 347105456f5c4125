import heapq
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_ota.errors import TamperedError, TransferError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.transfer.chunks import Chunk, Outcome
from edgefleet_ota.transfer.download import download
from edgefleet_ota.transfer.source import CHUNK_BYTES, Metered, RateLimit
from edgefleet_ota.transfer.window import Window

DATA = random.Random(0).randbytes(10 * CHUNK_BYTES + 123)


class Source:
    def __init__(self, data=DATA, chunks=None):
        self.data, self.chunks, self.starts = data, chunks, []

    def stream(self, name, offset=0):
        self.starts.append(offset)
        for count, at in enumerate(range(offset, len(self.data), CHUNK_BYTES)):
            if count == self.chunks:
                raise TransferError("lost")
            yield self.data[at : at + CHUNK_BYTES]


def _download(source, folder):
    return download(source, digest_of(DATA), len(DATA), folder).read_bytes()


@pytest.mark.parametrize(("damaged_chunk", "resumes_at"), [(None, 6), (2, 2)])
def test_a_download_resumes_from_its_first_doubtful_chunk(tmp_path, damaged_chunk, resumes_at):
    with pytest.raises(TransferError):
        _download(Source(chunks=6), tmp_path)
    if damaged_chunk:
        with next(tmp_path.glob("*.part")).open("r+b") as file:
            file.seek(damaged_chunk * CHUNK_BYTES + 9)
            file.write(b"never flushed")
    assert _download(source := Source(), tmp_path) == DATA
    assert source.starts == [resumes_at * CHUNK_BYTES]


@pytest.mark.parametrize(
    "served", [DATA[:-1], DATA + b"x", b"x" + DATA[1:]], ids=str.split("short long other")
)
def test_wrong_bytes_leave_nothing_behind(tmp_path, served):
    with pytest.raises(TamperedError):
        _download(Source(served), tmp_path)
    assert list(tmp_path.iterdir()) == []


def _simulate(seed, loss, bytes_per_second):
    """What arrived, and how many bytes crossed a link with 300 ms of delay."""
    chance, window = random.Random(seed), Window("it", 0, timeout=8)
    now, free_at, sent, arrivals, got = 0.0, 0.0, 0, [], b""
    while not window.finished:
        for offset in window.requests(now):
            free_at = max(free_at, now) + CHUNK_BYTES / bytes_per_second
            sent += CHUNK_BYTES
            if chance.random() >= loss:
                heapq.heappush(arrivals, (free_at + 0.3 + chance.random() * loss, offset))
        now += 0.1
        while arrivals and arrivals[0][0] <= now:
            at = heapq.heappop(arrivals)[1]
            window.receive(Chunk(Outcome.FOUND, 0, at, len(DATA), DATA[at : at + CHUNK_BYTES]), now)
        got += b"".join(iter(window.take, b""))
    return got, sent


@given(st.integers(0, 999), st.sampled_from([0, 0.1]))
def test_chunks_come_out_in_order_whatever_the_link_does(seed, loss):
    assert _simulate(seed, loss, 250_000)[0] == DATA


def test_a_very_slow_link_does_not_carry_everything_twice():
    got, sent = _simulate(0, 0, bytes_per_second=4000)
    assert got == DATA
    assert sent <= 1.3 * len(DATA)


def test_a_silent_server_ends_the_try():
    with pytest.raises(TransferError, match="stopped answering"):
        _simulate(0, 1, 250_000)


def test_a_bandwidth_cap_spaces_the_chunks(monkeypatch):
    clock, counted = [0.0], []
    monkeypatch.setattr("edgefleet_ota.transfer.source.time.monotonic", lambda: clock[-1])
    metered = Metered(
        Source(), counted.append, RateLimit(lambda: 10_000), lambda it: clock.append(clock[-1] + it)
    )
    assert b"".join(metered.stream("it")) == DATA
    assert (sum(counted), clock[-1]) == (len(DATA), pytest.approx(len(DATA) / 10_000))


@pytest.mark.parametrize(("wait", "asked_again"), [(0.01, False), (1, True)])
def test_a_chunk_that_is_overtaken_is_asked_for_again_only_if_it_stays_away(wait, asked_again):
    window = Window("it", 0, timeout=8)

    def deliver(offsets):
        for at in offsets:
            window.receive(Chunk(Outcome.FOUND, 0, at, len(DATA), DATA[at : at + CHUNK_BYTES]), 0)

    deliver(window.requests(0))
    window.take()
    late, *others = window.requests(0)
    deliver(others)
    assert (late in window.requests(wait)) is asked_again
