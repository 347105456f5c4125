"""What sealing to a TPM costs: at a start, for each answer, and in memory for a 1 GB model.

The TPM is swtpm. Three real agents serve INT8 ResNet-18, and take turns.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from msgspec.json import encode
from msgspec.structs import replace

from benchmarks.resnet import build_release
from benchmarks.serving import NAME, caller, photo
from benchmarks.timing import interleaved_medians
from edgefleet.demo.script import OWN_TARGET
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_agent.state.slots import Slots
from edgefleet_agent.update.fetcher import Fetcher, UpdateSource
from edgefleet_ota.delta.layout import Offer
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.errors import NotFoundError
from edgefleet_ota.formats import digest_of_file
from edgefleet_ota.manifest import encode_manifest
from edgefleet_ota.messages import Installed
from edgefleet_ota.release import describe_file, read_release
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.source import CHUNK_BYTES
from tests.support.processes import AGENT, AgentProcess, call
from tests.support.releases import MODEL, make_release
from tests.support.site import Site
from tests.support.swtpm import SoftwareTpm
from tests.support.waiting import eventually

STARTS, REQUESTS = 11, 300


def start_and_answers(folder, tpm):
    models = tpm.env | {"EDGEFLEET_AGENT_SEAL_MODELS": "true"}
    with ExitStack() as stack:
        site, agents = stack.enter_context(closing(Site(folder))), {}
        for name, env in {"plain": {}, "sealed": tpm.env, "sealed-models": models}.items():
            token = site.client.create_token()["token"]
            call(AGENT, "enroll", token, "--name", name, "--state", folder / name, env=env)
            agents[name] = agent = AgentProcess(folder / name, env)
            stack.callback(agent.kill_family)
            agent.start()
        site.client.publish(build_release(folder, "1", [OWN_TARGET]))
        assert site.roll_out("1", model=NAME)["state"] == "completed"
        eventually(lambda: NAME in site.client.device("sealed-models")["protection"]["detail"])
        site.stop()

        frame, times = photo(224, 224), {name: [] for name in agents}
        for agent in agents.values():
            agent.stop()
        for _ in range(STARTS):
            for name, agent in agents.items():
                times[name].append(first_answer(agent, frame))
        starts = {name: statistics.median(it) * 1000 for name, it in times.items()}
        show("Start to first answer, offline", starts, "15%")
        asks = {name: caller(it.start().url, frame) for name, it in agents.items()}
        show("One answer", interleaved_medians(asks, REQUESTS), "nothing")


def first_answer(agent, frame):
    start = time.monotonic()
    agent.start("--heartbeat", "30s", wait=False)
    while "serving on" not in agent.log:  # More often than a test would look.
        time.sleep(0.005)
    caller(eventually(agent._announced)[1], frame)()
    seconds = time.monotonic() - start
    agent.stop()
    return seconds


def show(title, medians, aim):
    print(f"{title} (aim: it grows by {aim}):")
    for name, it in medians.items():
        print(f"  {name:14}{it:9.2f} ms {it / medians['plain'] - 1:+7.1%}", flush=True)


class Files(dict):
    """Stands in for the server, with a path for each name."""

    def stream(self, name, offset=0):
        if name not in self:
            raise NotFoundError(name)
        with self[name].open("rb") as file:
            file.seek(offset)
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    def add(self, path):
        self[names.file(digest := digest_of_file(path))] = path
        return digest

    def publish(self, folder, version, megabytes, block):
        """A release whose model is that block again and again, and then its version."""
        release = make_release(folder, version)
        with (model := release / "cpu/model.onnx").open("wb") as out:
            out.writelines([*[block] * megabytes, version.encode()])
        manifest = read_release(release)["cpu"].manifest
        manifest = replace(manifest, model_files=(describe_file(release, "cpu/model.onnx"),))
        (release / manifest.path).write_bytes(encode_manifest(manifest))
        for file in manifest.files:
            self[names.file(file.sha256)] = release / file.path
        return Installed(version, "cpu", self.add(release / manifest.path)), model


@contextmanager
def measured(title):
    """Prints the time, and the most that this process grew by, with its new children."""
    own, done = psutil.Process(), threading.Event()
    before, earlier, most = own.memory_info().rss, set(own.children()), [0]

    def watch():
        while not done.wait(0.05):
            with suppress(psutil.Error):
                used = sum(it.memory_info().rss for it in {own, *own.children()} - earlier)
                most[0] = max(most[0], used - before)

    (watcher := threading.Thread(target=watch)).start()
    start = time.monotonic()
    yield
    done.set()
    watcher.join()
    print(f"  {title:32}{time.monotonic() - start:6.1f} s {most[0] / 1e6:5.0f} MB", flush=True)


def large_model(folder, tpm, megabytes):
    print(f"A model of {megabytes} MB:")
    server, block = Files(), os.urandom(10**6)
    (old, first), (new, second) = (server.publish(folder, it, megabytes, block) for it in "12")
    with (delta := folder / "delta").open("wb") as out:
        make_delta(ModelFile(second), ModelFile(first), out)
    (offer := folder / "offer").write_bytes(encode(Offer(server.add(delta), delta.stat().st_size)))
    server[names.delta(digest_of_file(second), digest_of_file(first))] = offer
    del server[names.file(digest_of_file(second))]  # So only the delta can make it.
    for form in ("plain", "sealed"):
        with tempfile.TemporaryDirectory(dir=folder) as state:
            (vault := Vault(Path(state), tpm.address)).adopt(*vault.new_key())
            slots = Slots(Path(state), SealedModels(Path(state), vault, seals_all=form == "sealed"))
            fetcher = Fetcher(slots, None, MODEL, [old, new], UpdateSource(server, None), print)
            with measured(f"{form}, downloaded"):
                fetcher.fetch(old)
            with measured(f"{form}, made from a delta"):
                fetcher.fetch(new)
            with measured(f"{form}, made ready for a worker"):
                if form == "plain":
                    assert slots.is_whole(MODEL, new)
                with slots.sealed.opened(slots.artifact(MODEL, new)) as copy:
                    if copy:
                        copy.work.result()
                        size = (copy.folder / "cpu/model.onnx").stat().st_size
            slots.sealed.memory.clear()
    print(f"  While a worker loads the sealed one, its copy in memory takes {size / 1e6:.0f} MB.")


def main(parts):
    with closing(SoftwareTpm()) as tpm:
        if "start" in parts:
            with tempfile.TemporaryDirectory() as folder:
                start_and_answers(Path(folder), tpm)
        for megabytes in (100, 1000) if "large" in parts else ():
            with tempfile.TemporaryDirectory() as folder:
                large_model(Path(folder), tpm, megabytes)


if __name__ == "__main__":
    main(sys.argv[1:] or ["start", "large"])
