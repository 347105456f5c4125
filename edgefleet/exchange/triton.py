"""Exports one artifact as a model in a Triton repository, which KServe can serve too."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgefleet.exchange import new_folder
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import encode_readably
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.manifest import Manifest
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.tasks import TASKS
from edgefleet_targets.tensors import TensorInfo

KINDS = {"cpu": "KIND_CPU", "cuda": "KIND_GPU"}
MAX_BATCH = 64


def export_triton(release: AnyPath, out: AnyPath, target: str | None = None) -> Path:
    """Adds the model to the repository `out`, and returns its folder there."""
    artifact = _choose(read_release(Path(release)), target)
    manifest = artifact.manifest
    if manifest.steps:
        raise InputError(f"{release} is a program of several steps, and Triton takes one model.")
    artifact.verify()
    pipeline, _ = artifact.open(on_cpu=True)
    check_known_answers(manifest.known_answers, pipeline, artifact.release)
    with new_folder(place := Path(out, manifest.name)) as folder:
        (folder / "1").mkdir()
        files = {
            "1/model.onnx": manifest.model_files[0],
            "labels.txt": manifest.labels,
            "tokenizer.json": manifest.tokenizer,
        }
        for name, file in files.items():
            if file:
                shutil.copyfile(artifact.release / file.path, folder / name)
        lines = _configuration(manifest, pipeline.runtime.inputs, pipeline.runtime.outputs)
        (folder / "config.pbtxt").write_text("\n".join(lines) + "\n", "utf-8")
        (folder / "pipeline.json").write_bytes(encode_readably(manifest.pipeline))
    return place


def _choose(artifacts: dict[str, Artifact], target: str | None) -> Artifact:
    """Chooses the artifact. The default has the lowest rank, and so needs the least hardware."""
    supported = {
        name: it
        for name, it in sorted(artifacts.items(), key=lambda item: item[1].manifest.target.rank)
        if it.manifest.target.runtime == "onnxruntime" and it.manifest.target.processor in KINDS
    }
    if not supported:
        raise InputError("Triton needs ONNX. Build the target cpu, x86-cpu, arm-cpu or nvidia-gpu.")
    if target and target not in supported:
        raise InputError(f"Of this release, Triton can serve {', '.join(supported)}, not {target}.")
    return supported[target or next(iter(supported))]


def _configuration(
    manifest: Manifest, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> Iterator[str]:
    """Yields the lines of config.pbtxt.

    Triton leaves the batch out of each shape. It takes no empty shape, so a scalar is [1].
    """
    batched = all(len(it.shape) > 1 and it.shape[0] == -1 for it in (*inputs, *outputs))
    yield f"name: {_quoted(manifest.name)}"
    yield 'backend: "onnxruntime"'
    yield f"max_batch_size: {MAX_BATCH if batched else 0}"
    yield from (f"input {{ {_tensor(info, batched)} }}" for info in inputs)
    for info in outputs:
        labelled = manifest.labels and TASKS.find(manifest.pipeline.task).labels_name_the_output
        labels = ' label_filename: "labels.txt"' if labelled and info == outputs[0] else ""
        yield f"output {{ {_tensor(info, batched)}{labels} }}"
    yield f"instance_group {{ kind: {KINDS[manifest.target.processor]} }}"
    for key, value in (("version", manifest.version), ("target", manifest.target.name)):
        yield f'parameters {{ key: "edgefleet_{key}" value {{ string_value: {_quoted(value)} }} }}'


def _tensor(info: TensorInfo, batched: bool) -> str:
    kind, shape = info.dtype.upper().replace("FLOAT", "FP"), list(info.shape[batched:])
    return f"name: {_quoted(info.name)} data_type: TYPE_{kind} dims: {shape or [1]}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
