"""Samples that go to a site's server through its real intake, with no agent to take them."""

import io
import secrets

import msgspec
import numpy as np
from PIL import Image

from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import LocalSettings
from edgefleet_ota.samples import Sample, SamplePiece
from edgefleet_ota.transfer.upload import Piece
from edgefleet_server.devices import inventory
from edgefleet_server.intake.samples import SampleIntake
from edgefleet_targets.tasks import Prediction
from tests.support.releases import MODEL


def scene(seed, size=(96, 64), light=1.0, form="PNG"):
    """A picture that is like no other seed's."""
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3)) * light
    image = Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


def make_sample(data, **fields):
    usual = {
        "id": secrets.token_hex(8),
        "model": MODEL,
        "version": "1",
        "task": "classification",
        "input_kind": "pictures",
        "rule": "random",
        "predictions": (Prediction(0, "red", 0.6), Prediction(1, "green", 0.3)),
        "suffix": ".png",
    }
    return Sample(data=data, **usual | fields)


class Sender:
    """An enrolled device that says that it shares its inputs."""

    intake = None  # By default a new one for each piece, as if another replica took it.

    def __init__(self, site, name="one", labels=None, *, shares=True):
        self.site, self.folder = site, site.enrol(name, labels).folder
        with site.server.fleet.write() as work:
            device = inventory.find_device(work, name)
            local = LocalSettings(share_inputs=shares)
            self.id, device.hello = device.id, msgspec.structs.replace(device.hello, settings=local)

    def piece(self, sample, start=0, end=None, **options):
        """Sends part of an encoded sample, and returns the reply."""
        whole = msgspec.msgpack.encode(sample)
        piece = Piece(1, digest_of(whole), len(whole), start, whole[start:end])
        sent = SamplePiece(piece, sample.model, **{"age": 0} | options)
        return (self.intake or SampleIntake(self.site.server.fleet)).take(self.id, sent)

    def send(self, data, **fields):
        """Sends a whole sample, and returns it."""
        stored = self.piece(sample := make_sample(data, **fields)).stored
        assert stored.size == len(msgspec.msgpack.encode(sample)), stored
        return sample
