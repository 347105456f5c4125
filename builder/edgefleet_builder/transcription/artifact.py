"""Writes a transcriber as the artifact of one target."""

import shutil
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefleet_builder.formats import large_tensor_spans
from edgefleet_builder.transcription import known
from edgefleet_builder.transcription.job import SpeechJob
from edgefleet_builder.transcription.search import Chosen
from edgefleet_ota.formats import SOUND, TEXT, feature_of
from edgefleet_ota.manifest import File, Manifest, Scores, TensorMap, encode_manifest
from edgefleet_ota.release import describe_file
from edgefleet_targets.profiles import Target
from edgefleet_targets.speech.spec import TRANSCRIPTION
from edgefleet_targets.tasks import TASKS

GRAPHS = "encoder.onnx", "decoder.onnx"


def write_artifact(
    job: SpeechJob, chosen: Chosen, target: Target, method: str, release: Path
) -> Manifest:
    """It records no answers for the server, as they would be the text of the user's recordings."""
    (folder := release / target.name).joinpath("known").mkdir(parents=True)

    def add(name: str, source: Path) -> File:
        shutil.copyfile(source, folder / name)
        return describe_file(release, f"{target.name}/{name}")

    def add_graph(name: str, source: Path) -> File:
        spans, mapped = TensorMap(large_tensor_spans(source)), f"{name}.tensors.json"
        (folder / mapped).write_bytes(msgspec.json.encode(spans))
        return replace(
            add(name, source), tensor_map=describe_file(release, f"{target.name}/{mapped}")
        )

    recipe, heard = chosen.recipe, chosen.heard
    inputs = tuple(add(f"known/{it}", known.FOLDER / it) for it in known.SAID)
    limit = heard.limit(job.heard) if recipe.rounds_activations else known.LEAST_LIMIT
    manifest = Manifest(
        requires=(feature_of(TASKS, TRANSCRIPTION), SOUND, TEXT),
        name=job.spec.name,
        version=job.spec.version,
        target=replace(target, needs=replace(target.needs, memory_bytes=_memory(job, chosen))),
        precision=recipe.precision,
        pipeline=chosen.model.spec,
        model_files=tuple(map(add_graph, GRAPHS, chosen.model.graphs)),
        tokenizer=add("tokenizer.json", chosen.model.tokenizer),
        known_answer_files=inputs,
        known_answers=known.known_answers(heard, limit, [it.path for it in inputs]),
        scores=Scores(
            metric=job.metric,
            score=max(0, round(100 - chosen.errors.rate, 3)),
            reference=max(0, round(100 - job.errors.rate, 3)),
            samples=len(chosen.answers),
            method=method,
            labelled=job.truths is not None,
        ),
        source_sha256=job.checkpoint.origin.sha256,
        origin=job.checkpoint.origin,
        data={"evaluation": job.data.used} if job.data else {},
        recipe={"encoder": recipe.encoder, "decoder": recipe.decoder, "budget": job.budget},
        tools={it: version(it) for it in ("edgefleet", "onnx")},
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    return manifest


def _memory(job: SpeechJob, chosen: Chosen) -> int:
    """The least that it needs. Weights that compute in float are unpacked as they load."""
    config, recipe = job.checkpoint.config, chosen.recipe
    sizes = (1 if it == "int8" else 4 for it in (recipe.encoder, recipe.decoder))
    weights = sum(count * size for count, size in zip(config.weights, sizes, strict=True))
    length = config.max_source_positions
    attention = 2 * config.encoder_attention_heads * length**2
    return weights + 4 * (attention + 2 * config.decoder_layers * length * config.d_model)
