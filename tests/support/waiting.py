import time


def eventually(look, seconds=60, show=lambda: ""):
    """The first true value that `look` gives. The deadline is only there to end a broken test."""
    start = time.monotonic()
    while not (found := look()):
        waited = time.monotonic() - start
        assert waited < seconds, f"Gave up after {seconds} s on {look} {show()}"
        time.sleep(min(0.03 + waited / 10, 0.25))  # Looking takes the processor from the work.
    return found
