"""Exports a Transformers classifier or encoder, of pictures or text, from safetensors."""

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

TOOLS = ("transformers", "torch", "onnxscript")
HEADS = {
    "ForImageClassification": transformers.AutoModelForImageClassification,
    "ForImageClassificationWithTeacher": transformers.AutoModelForImageClassification,
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
    **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining"), transformers.AutoModel),
}
# Batches of different sizes and lengths, one of them padded, show what the export took as fixed.
TEXTS = (
    ["The pump in the second hall is running hot again.", "All is well."],
    ["Rain is expected before the harvest, so bring the grain in from the yard by Friday."],
)


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """Wraps a model so that it takes its inputs as a list, and returns one tensor."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: list[Any]) -> Any:
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        if "logits" not in result:
            states = result.last_hidden_state
            return states if states.ndim == 3 else result.pooler_output.flatten(1)
        independent = self.model.config.problem_type == "multi_label_classification"
        return result.logits.sigmoid() if independent else result.logits


def export(request: ExportRequest) -> list[Example]:
    model = _load(request.source)
    takes_text = model.main_input_name == "input_ids"
    if not takes_text and model.main_input_name != "pixel_values":
        raise UnsupportedModelError(f"it takes {model.main_input_name}, not pictures or text.")
    batches = _texts(model, request) if takes_text else _pictures(model, request)
    wrapper = _Wrapper(model, names := list(batches[0])).eval()
    with torch.no_grad():
        examples = [(list(it.values()), [wrapper(list(it.values()))]) for it in batches]
    open_axes = dict.fromkeys((0, 1) if takes_text else (0,), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        wrapper,
        (examples[0][0],),
        MODEL,
        input_names=names,
        output_names=["logits" if "Classification" in type(model).__name__ else "hidden_state"],
        dynamic_shapes=([open_axes] * len(names),),
        opset_version=OPSET,
        external_data=False,
    )
    return examples


def predict(request: PredictRequest) -> dict[str, Any]:
    model, count = _load(request.source), len(request.samples)
    arrays = {}
    if request.max_length:
        tokenizer, cut = _tokenizer(request.source), {"max_length": request.max_length}
        texts = (json.loads(Path(file).read_bytes())["text"] for file in request.samples)
        batches = [tokenizer(it, truncation=True, return_tensors="pt", **cut) for it in texts]
    else:
        load = transformers.AutoImageProcessor.from_pretrained
        processor = load(request.source, trust_remote_code=False)
        batches = [processor(it, return_tensors="pt") for it in load_pictures(request)]
        arrays["levels"] = centre_levels([it["pixel_values"] for it in batches[count:]])
    with torch.no_grad():
        for index, batch in enumerate(_accepted_inputs(model, it) for it in batches[:count]):
            arrays[f"output{index}"] = _Wrapper(model, list(batch))(list(batch.values())).numpy()
    return arrays


def _load(folder: str) -> Any:
    config = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    if "model_type" not in config:
        raise UnsupportedModelError(
            "its config.json is not that of Transformers. Export it as .pt2."
        )
    (name, *_) = config.get("architectures") or ["Model"]
    kind = next((kind for ending, kind in HEADS.items() if name.endswith(ending)), None)
    if kind is None or config.get("is_encoder_decoder") or "LMHead" in name:
        raise UnsupportedModelError(
            f"{name} is neither a classifier nor an encoder. Export it as .pt2."
        )
    model, found = kind.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        attn_implementation="eager",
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
