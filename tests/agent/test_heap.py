import psutil

from edgefleet_agent import heap


def test_memory_freed_in_the_middle_of_the_heap_goes_back_to_the_system():
    blocks = [bytearray(b"x" * 50_000) for _ in range(1000)]
    blocks = blocks[::50]  # These keep the heap from shrinking by itself.
    before = psutil.Process().memory_info().rss
    heap.trim()
    assert psutil.Process().memory_info().rss < before - 30e6
