"""Reads what the configuration files of Transformers, Sentence Transformers and timm say."""

from pathlib import Path
from typing import Any

from edgefleet_builder.data.files import read_document
from edgefleet_builder.data.labels import names_in
from edgefleet_builder.importing.exporters import UnsupportedModelError
from edgefleet_builder.importing.exporters.checkpoints import (
    ADVICE,
    DETR_SOFTMAX,
    architecture_of,
    is_timm,
    loader_of,
)
from edgefleet_builder.importing.kinds import names_in_folder
from edgefleet_builder.importing.processor import Json, read_processor, read_timm, sides
from edgefleet_builder.source import ModelConfig
from edgefleet_common.errors import InputError

CONFIG_FILES = ("config.json", "modules.json", "tokenizer.json")  # How their names end.
POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
MODULES = ("Transformer", "Pooling", "Normalize")
PROBLEMS = {"multi_label_classification": True, "single_label_classification": False}
MAX_LENGTH = 512


def folder_with_config(model: Path) -> Path | None:
    """Finds a Transformers configuration beside the file, or above its folder `onnx`."""
    for folder in model.parents[: 2 if model.parent.name == "onnx" else 1]:
        if (config := folder / "config.json").is_file() and b'"model_type"' in config.read_bytes():
            return folder
    return None


def read_config(root: Path | None, model: Path) -> ModelConfig:
    if root is None:
        return ModelConfig()
    files = {Path(name).name: root / name for name in reversed(names_in_folder(root))}

    def read(name: str) -> Any:
        beside = (model if model.is_dir() else model.parent) / name
        path = beside if beside.is_file() else files.get(name)
        return read_document(path) if path else {}

    try:
        config = read("config.json")
        architecture = architecture_of(config)
        size = {"size": sides(config["image_size"])} if config.get("image_size") else {}
        processor = read("preprocessor_config.json")
        processor = processor or read("processor_config.json").get("image_processor")
        picture, unsupported = read_processor(processor) if processor else ({}, {})
        if is_timm(config):
            picture, unsupported = read_timm(config["pretrained_cfg"])
        has_labels = any(
            it in architecture for it in ("Classification", "ObjectDetection", "Segmentation")
        )
        return ModelConfig(
            architecture=architecture,
            input=size | picture,
            unsupported=unsupported,
            labels=names_in(config.get("id2label")) if has_labels else [],
            tokenizer=files.get("tokenizer.json"),
            max_length=_max_length(
                config, read("tokenizer_config.json"), read("sentence_bert_config.json")
            ),
            multi_label=PROBLEMS.get(config.get("problem_type")),
            detr_softmax=DETR_SOFTMAX.get(config.get("model_type")),
            pooling=_pooling(root, read("modules.json")),
        )
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The configuration in {root} is not understood: {error!r}.") from error


def writes_text(folder: Path) -> bool:
    return _architecture_in(folder).endswith("ForCausalLM")


def is_whisper(folder: Path) -> bool:
    return _architecture_in(folder) == "WhisperForConditionalGeneration"


def _architecture_in(folder: Path) -> str:
    config = read_document(file) if (file := folder / "config.json").is_file() else {}
    return architecture_of(config) if isinstance(config, dict) else ""


def check_checkpoint(folder: Path, name: str) -> None:
    """Refuses a checkpoint that its configuration alone shows cannot be exported."""

    def read(file: Path) -> Any:
        return read_document(file) if file.is_file() else {}

    try:
        loader_of(read(folder / "config.json"))
        if "sampling_rate" in read(folder / "preprocessor_config.json"):
            raise UnsupportedModelError(f"it takes sound, not pictures or text. {ADVICE}")
    except UnsupportedModelError as error:
        raise InputError(f"Cannot export {name}: {error}") from error


def _max_length(config: Json, tokenizer: Json, sentences: Json) -> int:
    """Returns the most tokens in a text, with a cap so that a small device has enough memory."""
    limits = (config.get("max_position_embeddings"), tokenizer.get("model_max_length"), MAX_LENGTH)
    return int(sentences.get("max_seq_length") or min(filter(None, limits)))


def _pooling(root: Path, modules: list[Json]) -> str | None:
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := sorted(paths.keys() - set(MODULES)):
        raise InputError(
            f"This model has a {others[0]} module after its transformer, which would be left out. "
            "Export the whole model to ONNX, and give that file."
        )
    if "Pooling" not in paths:
        return None
    config = read_document(root / Path(paths["Pooling"]).name / "config.json")
    switches = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = config.get("pooling_mode") or "+".join(switches).replace("pooling_mode_", "")
    if mode not in POOLINGS:
        raise InputError(f"This model pools by {mode}. Only mean and cls are supported.")
    return POOLINGS[mode]
