"""Gives a server one of each thing that it must keep secret, and looks for them afterwards."""

import hashlib
import subprocess
from contextlib import closing

import pytest

from edgefleet_common import key_wrapping
from edgefleet_targets.tasks import Prediction
from tests.support.receivers import Receiver
from tests.support.releases import MODEL
from tests.support.samples import Sender, make_sample, scene

PASSPHRASE = "open sesame"


@pytest.fixture
def quick_passphrases(monkeypatch):
    """Leaves out Argon2, which is slow on purpose. Tests of the commands keep it."""
    monkeypatch.setattr(
        key_wrapping, "_stretch", lambda text, salt: hashlib.sha256(salt + text.encode()).digest()
    )


class Valuables:
    """`traces` has, by name, bytes that would give each one away."""

    def __init__(self, site):
        self._release = site.publish("1", ballast=100_000)
        (self.model,) = self._release.glob("cpu/*.onnx")
        self.sender = sender = Sender(site, "sender")
        self.sample = sender.send(scene(1), predictions=(Prediction(0, "seen-here", 0.5),))
        self.unfinished = make_sample(scene(2))
        assert sender.piece(self.unfinished, 0, 900).stored.size == 900
        with closing(Receiver()) as receiver:
            webhook = site.client.add_webhook(receiver.url)
            assert site.client.test_webhook(webhook["id"])["problem"] is None
        fleet = site.server.fleet
        self.traces = {
            "model": self.model.read_bytes()[50_000:50_200],
            "sample": self.sample.data[100:300],
            "thumbnail": fleet.sample_files.read(f"{sender.id}-{self.sample.id}.jpg")[700:900],
            "partial sample": self.unfinished.data[100:300],
            "answer": b"seen-here",
            "webhook secret": webhook["secret"].encode(),
            "webhook address": b"hunter2",
            "settings key": fleet.keys.for_settings,
            **{name: key[52:118] or key for name, key in fleet.keys.read_all().items()},
        }

    def found_in(self, data):
        return {name for name, trace in self.traces.items() if trace in data}

    def found_under(self, folder):
        """Another process reads the files, to leave SQLite's locks alone."""
        command = ["find", folder, "-type", "f", "-exec", "cat", "{}", "+"]
        return self.found_in(subprocess.run(command, capture_output=True).stdout)

    def check_served_by(self, site, out):
        site.client.download(f"{MODEL}:1", out)
        assert (out / "cpu" / self.model.name).read_bytes() == self.model.read_bytes()
        assert site.client.sample_file(MODEL, self.sample.id) == self.sample.data
        assert site.client.sample(MODEL, self.sample.id)["predictions"][0]["label"] == "seen-here"
        assert site.client.webhooks()[0]["url"].startswith("http://127.0.0.1")
