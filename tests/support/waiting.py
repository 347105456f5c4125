import time


def eventually(look, seconds=60):
    """The first true value that `look` gives. The deadline is only there to end a broken test."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"Gave up after {seconds} s on {look}"
        time.sleep(0.03)
    return found
