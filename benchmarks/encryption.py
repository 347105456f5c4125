"""What a passphrase costs a server: its start, a device's download, and 1 GB through a backup."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import interleaved_medians
from benchmarks.transfer import fleet_of_one, peak_megabytes, publish_weights, roll_out, update
from edgefleet_common.encryption import decrypting, encrypting, new_key
from tests.support.processes import OPERATOR, Daemon, call
from tests.support.releases import MODEL

LOCKED = {"EDGEFLEET_PASSPHRASE": "open sesame"}
KINDS = {"plain": {}, "encrypted": LOCKED}
SMALL, LARGE, STREAM = 50 * 10**6, 10**9, 500 * 10**6
ROUNDS = 3
NOWHERE = Path(os.devnull)


def processor_seconds(process):
    return sum(process.cpu_times()[:2])


def with_children():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def starts(folder):
    seen = {kind: [] for kind in KINDS}
    for _ in range(ROUNDS + 1):
        for kind, env in KINDS.items():
            server = Daemon([*OPERATOR, "server", "--data", folder / kind], folder / "log", env)
            began = time.perf_counter()
            try:
                server.start("--port", 0, "--enroll-port", 0, "--mqtt-port", 0)
                seen[kind].append(
                    (time.perf_counter() - began, processor_seconds(server.family()[0]))
                )
            finally:
                server.stop()
    for kind, times in seen.items():
        seconds, used = map(statistics.median, zip(*times[1:], strict=True))
        print(f"Start, {kind}: {seconds:.2f} s, {used:.2f} s of processor")


def downloads():
    seen = {kind: [] for kind in KINDS}
    with ExitStack() as stack:
        fleets = {kind: stack.enter_context(fleet_of_one(env=env)) for kind, env in KINDS.items()}
        for *_, agent in fleets.values():
            agent.start("--heartbeat", "30s")
        for number in range(ROUNDS):
            for kind, (folder, server, client, _) in fleets.items():
                seen[kind].append(download(folder, server, client, SMALL, f"model-{number}"))
    for kind, figures in seen.items():
        speed, used = map(statistics.median, zip(*figures, strict=True))
        print(f"Download, {kind}: {speed:.1f} MB/s, {used:.1f} ms of the server's processor a MB")


def download(folder, server, client, size, name):
    publish_weights(folder, client, size, name)
    before = processor_seconds(server.family()[0])
    seconds = roll_out(client, name)
    return size / 1e6 / seconds, (processor_seconds(server.family()[0]) - before) * 1e9 / size


def peak_of(*arguments):
    """The peak memory of a command, in MB."""
    command = [*OPERATOR, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | LOCKED, stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    return used.ru_maxrss / 1e3


def memory(size):
    with fleet_of_one(env=LOCKED) as (folder, server, client, agent):
        update(folder, client, agent, size)
        serving = peak_megabytes(server.process)
        agent.kill()
        for done in (folder / "one", folder / f"{MODEL}-1"):
            shutil.rmtree(done)
        backing_up = peak_of("backup", "--data", folder / "data", "--out", folder / "backup")
        restoring = peak_of("restore", folder / "backup", "--data", folder / "restored")
    figures = f"server {serving:.0f}, backup {backing_up:.0f}, restore {restoring:.0f}"
    print(f"Peak MB with a model of {size / 1e6:.0f} MB: {figures}")


def stream(folder):
    """Both read a cached file, and throw away what they write."""
    if not shutil.which("age"):
        sys.exit("The peer is missing: apt install age")
    with (plain := folder / "random").open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(STREAM // 10**6))
    call(["age-keygen", "--output", identity := folder / "identity"])
    key, ours, theirs = new_key(), folder / "ours", folder / "theirs"

    def encrypt(path=NOWHERE):
        with plain.open("rb") as file, path.open("wb") as out, encrypting(out, key) as writer:
            shutil.copyfileobj(file, writer)

    def decrypt():
        with ours.open("rb") as file, NOWHERE.open("wb") as out:
            shutil.copyfileobj(decrypting(file, key), out)

    def age(verb, path, out=NOWHERE):
        call(["age", verb, "--identity", identity, "--output", out, path])

    encrypt(ours)
    age("--encrypt", plain, theirs)
    methods = {
        "encrypt": encrypt,
        "age --encrypt": lambda: age("--encrypt", plain),
        "decrypt": decrypt,
        "age --decrypt": lambda: age("--decrypt", theirs),
    }
    used = interleaved_medians(methods, 2 * ROUNDS + 1, with_children)
    for name, milliseconds in used.items():
        print(f"Stream, {name}: {STREAM / 1e3 / milliseconds:,.0f} MB for each second of processor")


def main():
    with tempfile.TemporaryDirectory() as folder:
        stream(Path(folder))
        starts(Path(folder))
    downloads()
    for size in (10**7, LARGE):
        memory(size)


if __name__ == "__main__":
    main()
