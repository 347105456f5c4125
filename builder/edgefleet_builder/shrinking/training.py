"""Runs the trainer in PyTorch's environment, on examples that are written once for each size."""

import json
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx

from edgefleet_builder.graph.portable import make_portable
from edgefleet_builder.importing.frameworks import environment
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.shrinking.candidates import Candidate
from edgefleet_builder.shrinking.examples import Examples, choose_loss
from edgefleet_builder.shrinking.structure import fixed_layers
from edgefleet_builder.shrinking.trainer import RATIOS, Request
from edgefleet_builder.tool_environment import TIMEOUT_SECONDS, run_tool
from edgefleet_targets.profiles import Limits
from edgefleet_targets.tasks.decoders import grid_cells

OPSET = 17  # The latest that onnx2torch knows.


@dataclass(frozen=True)
class Trained:
    model: onnx.ModelProto
    seen: int  # Examples, with repeats.
    device: str


class Training:
    """Prunes and trains models that take the same input as `whole`, which has all its layers."""

    def __init__(self, whole: Candidate, examples: Examples, seconds: float) -> None:
        self._whole, self._folder = whole, whole.job.new_folder()
        shutil.copytree(Path(__file__).with_name("trainer"), self._folder / "trainer")
        whole.job.progress.say("making examples to train on")
        self._pictures = len(examples.samples)
        self._count = examples.write(whole.job, self._folder, seconds)

    def pruned(self) -> dict[float, Path]:
        """The model with each share of its channels removed."""
        self._whole.job.progress.say("ranking channels")
        self._run("prune", self._whole, 0)
        return {ratio: self._folder / f"{ratio}.onnx" for ratio in RATIOS}

    def train(self, student: Candidate, seconds: float) -> Trained:
        student.job.progress.say(f"training for up to {seconds:.0f} s")
        self._run("train", student, seconds)
        done = json.loads((self._folder / "trained.json").read_text())
        return Trained(onnx.load(self._folder / "trained.onnx"), done["seen"], done["device"])

    def close(self) -> None:
        shutil.rmtree(self._folder)

    def _run(self, action: str, candidate: Candidate, seconds: float) -> None:
        job, model = candidate.job, make_portable(candidate.model, Limits(opset=OPSET))
        onnx.save(model, self._folder / "model.onnx")
        self._write_probe(job)
        outputs = [it.name for it in job.reference.spec.outputs]
        loss, fixed = choose_loss(job), fixed_layers(model)
        request = Request(loss, self._pictures, self._count, outputs, fixed, time.time() + seconds)
        (self._folder / "request.json").write_text(json.dumps(asdict(request)))
        command = [str(environment("pytorch")), "-Esm", "trainer", action, "request.json"]
        failure = f"PyTorch cannot {action} the model"
        run_tool(command, failure, self._folder, TIMEOUT_SECONDS + int(seconds))

    def _write_probe(self, job: Job) -> None:
        """One input with its outputs, by which the trainer checks its conversion."""
        spec, given = job.reference.spec, prepare(job.reference, job.search_samples[0])
        assert spec.image is not None
        is_yolox = choose_loss(job) == "yolox"
        cells = grid_cells(spec.image.size, spec.outputs[0].shape[1]) if is_yolox else None
        np.savez(
            self._folder / "probe.npz",
            input=next(iter(given.tensors.values())),
            outputs=np.concatenate([it.ravel() for it in job.reference.outputs(given).values()]),
            grid=spec.image.size[::-1] if cells is None else cells,
        )
