"""Runs in the timm environment: FOLDER NAME... Saves a tiny detector with random weights.

Beside it goes what its own processor finds in FOLDER/picture.png.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from PIL import Image

sys.path.append(str(Path(__file__).parents[3] / "builder/edgefleet_builder/importing"))
from exporters.vision import import_torchvision

SIZE = {"height": 96, "width": 128}
LABELS = {"id2label": {0: "N/A", 1: "nut", 2: "N/A", 3: "bolt", 4: "washer"}}
LAYERS = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "decoder_attention_heads": 2}
ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 32, "encoder_attention_heads": 2}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def resnet(kind, stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
    return kind(**sizes, layer_type="basic", out_indices=stages)


def detr():
    backbone = resnet(tf.ResNetConfig, [4])
    config = tf.DetrConfig(backbone_config=backbone, num_queries=20, **LAYERS, **ENCODER, **LABELS)
    return config, tf.DetrImageProcessorPil(size=SIZE)


def yolos():
    sizes = {"image_size": [96, 128], "num_detection_tokens": 20, "intermediate_size": 32}
    return tf.YolosConfig(**sizes, **VIT, **LABELS), tf.YolosImageProcessorPil(size=SIZE)


def rt_detr():
    config = tf.RTDetrConfig(
        backbone_config=resnet(tf.RTDetrResNetConfig, [2, 3, 4]),
        encoder_in_channels=[16, 16, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        num_queries=20,
        **LAYERS | ENCODER | LABELS,
    )
    return config, tf.RTDetrImageProcessorPil(size=SIZE)


def rf_detr():
    backbone = {"model_type": "rf_detr_dinov2", "patch_size": 16, "image_size": 128, **VIT}
    backbone |= {"out_indices": [1, 2], "num_windows": 1}
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    layers = {key: it for key, it in LAYERS.items() if "heads" not in key}
    config = tf.RfDetrConfig(
        backbone_config=backbone, num_queries=20, group_detr=1, **layers | heads | LABELS
    )
    return config, tf.RfDetrImageProcessor(size=SIZE)


def enliven(model, given):
    """A new model's queries are all alike, and its scores start near zero."""
    for name, weight in model.named_parameters():
        if any(it in name for it in ("query", "detection_tokens")):
            weight.normal_(0, 1)
        elif weight.ndim > 1:
            weight.normal_(0, (1 / weight[0].numel()) ** 0.5)
        elif name.endswith("bias"):
            weight.normal_(0, 0.1)
    for module in (it for it in model.modules() if isinstance(it, torch.nn.BatchNorm2d)):
        module.train().momentum = 1.0  # Or else its activations die away.
    model(**given)
    model.eval()


import_torchvision()
folder = Path(sys.argv[1])
picture = Image.open(folder / "picture.png")
for wanted in sys.argv[2:]:
    torch.manual_seed(0)
    config, processor = globals()[wanted]()
    given = processor(picture, return_tensors="pt")
    with torch.no_grad():
        enliven(model := tf.AutoModelForObjectDetection.from_config(config).eval(), given)
        outputs = model(**given)
    (found,) = processor.post_process_object_detection(outputs, 0.25, [picture.size[::-1]])
    rows = torch.column_stack([found["boxes"], found["scores"], found["labels"]])
    np.save(folder / f"{wanted}.npy", rows.numpy())
    for part in (model, processor):
        part.save_pretrained(folder / wanted)
