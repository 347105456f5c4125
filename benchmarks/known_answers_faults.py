"""Honest and faulty ways to run an artifact. The builder fits on only those marked with a star."""

import json
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from msgspec.structs import replace as changed

from edgefleet_builder.formats import large_tensor_spans
from edgefleet_builder.source import reference_target
from edgefleet_targets.pipeline import Pipeline, open_runtime
from edgefleet_targets.profiles import builtin_targets


def honest_pipelines(job, artifact):
    target, path = artifact.manifest.target, _model(artifact)
    yield "as built", _open(job, artifact)
    yield "the source model", job.reference
    if target.runtime == "litert":
        plain = _open(job, artifact)
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        plain.runtime._interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
        plain.runtime._interpreter.allocate_tensors()
        yield "kernels without XNNPACK", plain
    else:
        session = target.options["session"] | {"session.disable_quant_qdq": "1"}
        unfused = changed(target, options={"session": session})
        yield "no integer fusions", _open(job, artifact, target=unfused)
        yield "OpenVINO", _open(job, artifact, target=builtin_targets()["intel-npu"])


def faulty_pipelines(job, artifact):
    spec, labels = artifact.manifest.pipeline, job.labels or list(map(str, range(_classes(job))))
    for name, image in _pictures(spec.image) if spec.image else ():
        yield name, _open(job, artifact, spec=changed(spec, image=image))
    for name, tokenizer in _tokenizers(job) if spec.text else ():
        yield name, _open(job, artifact, tokenizer=tokenizer)
    yield "shifted labels *", _open(job, artifact, labels=labels[1:] + labels[:1])
    for name, change in (("a constant output *", {}.setdefault), ("zeros", lambda _, it: it * 0)):
        broken = _open(job, artifact)
        broken.outputs = _changed_outputs(broken.outputs, change)
        yield name, broken
    for name, damage in DAMAGES.items():
        yield name, _open(job, artifact, model=_rewritten(job, _model(artifact), damage))


def retrained(job):
    """The job with every float weight moved by about 1%. None for a quantised source."""
    if not job.source.is_float:
        return None

    def nudge(layers, random):
        for layer in layers:
            layer *= 1 + 0.01 * random.standard_normal(layer.size)

    path = _rewritten(job, job.source.path, nudge)
    runtime, _ = open_runtime(reference_target(job.source.format), path, on_cpu=True, threads=1)
    return replace(job, reference=job.pipeline(job.reference.spec, runtime))


def _zero_part(layers, random):
    layer = layers[len(layers) // 2]
    layer[: layer.size // 4] = 0


def _shuffle_layer(layers, random):
    random.shuffle(layers[len(layers) // 3])


def _scatter(layers, random):
    for layer in layers:
        to, taken = random.randint(layer.size, size=(2, layer.size // 50))
        layer[to] = layer[taken]


DAMAGES = {
    "a quarter of a layer zeroed": _zero_part,
    "a layer shuffled": _shuffle_layer,
    "2% of the weights wrong": _scatter,
}


def _rewritten(job, model, change):
    data = np.fromfile(model, np.uint8)
    spans = [it for it in large_tensor_spans(model) if len(it.shape) > 1 and it.dtype != "int64"]
    layers = [data[it.offset : it.offset + it.length].view(it.dtype) for it in spans]
    change([it for it in layers if it.size >= 1024], np.random.RandomState(0))
    data.tofile(path := job.new_folder() / model.name)
    return path


def _pictures(image):
    low, high = image.range
    yield "swapped channels *", changed(image, color={"rgb": "bgr", "bgr": "rgb"}[image.color])
    yield "upper half of the range *", changed(image, range=((low + high) / 2, high))
    yield "a range 255 times too small", changed(image, range=(low / 255, high / 255))
    yield "a range twice too large", changed(image, range=(low * 2, high * 2))
    yield "inverted", changed(image, range=(high, low))
    if len(image.mean) > 1:
        yield "no mean or deviation", changed(image, mean=(0.0,), std=(1.0,))
    yield "a crop to the middle half", changed(image, resize="crop", crop_fraction=0.5)


def _tokenizers(job):
    def ids_moved(it):
        words = it["model"]["vocab"]
        it["model"]["vocab"] = {word: n - (n > 1000) for word, n in words.items()}

    changes = {
        "ids moved by one": ids_moved,
        "no lower-casing": lambda it: it.update(normalizer=None),
        "no special tokens": lambda it: it.update(post_processor=None),
        "no splitting into words": lambda it: it.update(pre_tokenizer=None),
    }
    for name, change in changes.items():
        change(tokenizer := json.loads(job.tokenizer_file))
        (path := job.new_folder() / "tokenizer.json").write_text(json.dumps(tokenizer))
        yield name, path


def _changed_outputs(outputs, change):
    return lambda given, *_: {name: change(name, it) for name, it in outputs(given).items()}


def _classes(job):
    return job.reference.spec.outputs[0].shape[-1]


def _model(artifact):
    return artifact.release / artifact.manifest.model_files[0].path


def _open(job, artifact, *, target=None, model=None, spec=None, labels=None, tokenizer=None):
    target, model = target or artifact.manifest.target, model or _model(artifact)
    runtime, _ = open_runtime(target, model, on_cpu=True, threads=1)
    spec = spec or artifact.manifest.pipeline
    return Pipeline(spec, labels or job.labels, runtime, tokenizer or job.tokenizer)
