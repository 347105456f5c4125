"""Decides from a checkpoint's `config.json` how Transformers loads it, or that it is refused.

The builder asks too, before it installs a framework or fetches any weights.
"""

from typing import Any

from . import UnsupportedModelError

HEADS = {  # The class that loads it, by how the name of its architecture ends.
    "ForImageClassification": "AutoModelForImageClassification",
    "ForImageClassificationWithTeacher": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForObjectDetection": "AutoModelForObjectDetection",
    "ForSemanticSegmentation": "AutoModelForSemanticSegmentation",
    **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining"), "AutoModel"),
}
# The detectors, by `model_type`, and whether their scores are a softmax with a class for no object.
DETR_SOFTMAX = {
    **dict.fromkeys(("detr", "table-transformer", "yolos"), True),
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr", "lw_detr"), False),
    **dict.fromkeys(("d_fine", "deimv2", "rf_detr", "rt_detr", "rt_detr_v2"), False),
}
ADVICE = "Export it to ONNX, and give that file."


def is_timm(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config


def needs_timm(config: dict[str, Any]) -> bool:
    """A detector's backbone is often timm's, and its processor may need torchvision."""
    return is_timm(config) or config.get("model_type") in DETR_SOFTMAX


def architecture_of(config: dict[str, Any]) -> str:
    if is_timm(config) and not config.get("architectures"):
        return "TimmWrapper" + ("ForImageClassification" if config.get("num_classes") else "Model")
    return str((config.get("architectures") or [""])[0])


def loader_of(config: dict[str, Any]) -> str:
    """Names the class of Transformers that loads the checkpoint."""
    if "model_type" not in config and not is_timm(config):
        raise UnsupportedModelError(
            f"its config.json is not that of Transformers or timm. {ADVICE}"
        )
    if config.get("quantization_config"):
        raise UnsupportedModelError("its weights are already quantised. Give the float checkpoint.")
    name = architecture_of(config) or "Model"
    loader = next((it for ending, it in HEADS.items() if name.endswith(ending)), None)
    if loader == "AutoModelForObjectDetection":
        if config.get("model_type") not in DETR_SOFTMAX:
            raise UnsupportedModelError(f"{name} is not a detector of the DETR family. {ADVICE}")
    elif loader is None or config.get("is_encoder_decoder") or "LMHead" in name:
        raise UnsupportedModelError(
            f"{name} is not a classifier, a detector, a semantic segmenter or an encoder. {ADVICE}"
        )
    return loader
