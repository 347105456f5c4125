"""Exports a checkpoint of Transformers or timm, from safetensors."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from . import (
    MODEL,
    OPSET,
    Example,
    ExportRequest,
    PredictRequest,
    UnsupportedModelError,
    centre_levels,
    load_pictures,
    random_input,
)
from .checkpoints import is_timm, loader_of, needs_timm
from .vision import import_torchvision

TOOLS = ("transformers", "torch", "onnxscript")
# Batches of different sizes and lengths, one of them padded, show what the export took as fixed.
TEXTS = (
    ["The pump in the second hall is running hot again.", "All is well."],
    ["Rain is expected before the harvest, so bring the grain in from the yard by Friday."],
)


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Wraps a model so that it takes its inputs as a list, and returns a list."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: list[Any]) -> list[Any]:
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        if "pred_boxes" in result:
            return [result.logits, result.pred_boxes]
        if "logits" not in result:
            states = result.last_hidden_state
            has_tokens = states.ndim == 3 and self.model.config.model_type != "timm_wrapper"
            return [states if has_tokens else result.pooler_output.flatten(1)]
        independent = self.model.config.problem_type == "multi_label_classification"
        return [result.logits.sigmoid() if independent else result.logits]


def export(request: ExportRequest) -> list[Example]:
    model = _load(request.source)
    takes_text = model.main_input_name == "input_ids"
    if not takes_text and model.main_input_name != "pixel_values":
        raise UnsupportedModelError(f"it takes {model.main_input_name}, not pictures or text.")
    batches = _texts(model, request) if takes_text else _pictures(model, request)
    wrapper = _Wrapper(model, names := list(batches[0])).eval()
    with torch.no_grad():
        examples = [(list(it.values()), wrapper(list(it.values()))) for it in batches]
    open_axes = dict.fromkeys((0, 1) if takes_text else (0,), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        wrapper,
        (examples[0][0],),
        MODEL,
        input_names=names,
        output_names=_output_names(model),
        dynamic_shapes=([open_axes] * len(names),),
        opset_version=OPSET,
        external_data=False,
    )
    if model.config.model_type == "timm_wrapper":  # timm itself knows ImageNet's names.
        MODEL.with_name("labels.json").write_text(json.dumps(model.config.id2label or {}))
    return examples


def _output_names(model: Any) -> list[str]:
    name = type(model).__name__
    if name.endswith("ForObjectDetection"):
        return ["logits", "pred_boxes"]
    return ["logits" if "Classification" in name or "Segmentation" in name else "hidden_state"]


def predict(request: PredictRequest) -> dict[str, Any]:
    model, count = _load(request.source), len(request.samples)
    arrays = {}
    if request.max_length:
        tokenizer, cut = _tokenizer(request.source), {"max_length": request.max_length}
        texts = (json.loads(Path(file).read_bytes())["text"] for file in request.samples)
        batches = [tokenizer(it, truncation=True, return_tensors="pt", **cut) for it in texts]
    else:
        load = transformers.AutoImageProcessor.from_pretrained
        processor = load(request.source, trust_remote_code=False, backend="pil")
        if "pred_boxes" in _output_names(model):
            return _detect(model, processor, request)
        batches = [processor(it, return_tensors="pt") for it in load_pictures(request)]
        arrays["levels"] = centre_levels([it["pixel_values"] for it in batches[count:]])
    with torch.no_grad():
        for index, batch in enumerate(_accepted_inputs(model, it) for it in batches[:count]):
            (output,) = _Wrapper(model, list(batch))(list(batch.values()))
            arrays[f"output{index}"] = output.numpy()
    return arrays


def _detect(model: Any, processor: Any, request: PredictRequest) -> dict[str, Any]:
    """Finds boxes with the processor's own post-processing, at the export's size."""
    assert request.size is not None
    size = dict(zip(("height", "width"), request.size, strict=True))
    pictures, count = load_pictures(request), len(request.samples)
    given = [processor(it, size=size, return_tensors="pt")["pixel_values"] for it in pictures]
    arrays = {"levels": centre_levels(given[count:])}
    for index, (picture, pixels) in enumerate(zip(pictures[:count], given, strict=False)):
        with torch.no_grad():
            (found,) = processor.post_process_object_detection(
                model(pixel_values=pixels), request.output["score_threshold"], [picture.size[::-1]]
            )
        corners = found["boxes"].clamp(min=0).minimum(torch.tensor(picture.size * 2))
        rows = torch.column_stack([corners, found["scores"], found["labels"]])
        best_first = found["scores"].argsort(descending=True, stable=True)
        arrays[f"found{index}"] = rows[best_first[: request.output["max_detections"]]].numpy()
    return arrays


def _load(folder: str) -> Any:
    config = json.loads(Path(folder, "config.json").read_bytes())
    if needs_timm(config):
        import_torchvision()
    kind = getattr(transformers, loader_of(config))
    model, found = kind.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        attn_implementation=None if is_timm(config) else "eager",
        output_loading_info=True,
    )
    is_encoder = kind is transformers.AutoModel  # Its pooler is not used.
    if missing := [key for key in found["missing_keys"] if not (is_encoder and "pooler" in key)]:
        raise UnsupportedModelError(f"the checkpoint lacks weights, such as {min(missing)}.")
    return model.eval()


def _tokenizer(source: str) -> Any:
    folder = Path(source)
    if (apart := folder.parent / "components" / "tokenizer").is_dir():  # As MLflow keeps it.
        folder = apart
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UnsupportedModelError("its folder holds no tokenizer. Save that beside the weights.")
    return tokenizer


def _texts(model: Any, request: ExportRequest) -> list[dict[str, Any]]:
    tokenizer = _tokenizer(request.source)
    tokenizer.backend_tokenizer.save(str(MODEL.with_name("tokenizer.json")), pretty=False)
    return [
        _accepted_inputs(model, tokenizer(texts, padding=True, return_tensors="pt"))
        for texts in TEXTS
    ]


def _accepted_inputs(model: Any, batch: Any) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in batch.items() if name in parameters}


def _pictures(model: Any, request: ExportRequest) -> list[dict[str, Any]]:
    shape = (None, getattr(model.config, "num_channels", 3), None, None)
    return [
        {"pixel_values": torch.from_numpy(random_input(shape, "float32", request, n))}
        for n in (2, 1)
    ]
