"""Runs in the pytorch environment: FOLDER NAME... Each writes one source."""

import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
import transformers

folder = Path(sys.argv[1])
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def network(*more):
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), *more]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8, 4))


def save(model, name, side=24):
    program = torch.export.export(
        model, (torch.zeros(2, 3, side, side),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.export.save(program, folder / name)


def program():
    save(network().eval(), "model.pt2")


def training():
    save(network(torch.nn.Dropout(0.5)).train(), "training.pt2")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (str(folder / "ran"),)


def pickled():
    torch.save(MakesAFolder(), folder / "inputs")
    with (
        zipfile.ZipFile(folder / "model.pt2") as whole,
        zipfile.ZipFile(folder / "pickled.pt2", "w") as changed,
    ):
        for name in whole.namelist():
            swap = "sample_inputs" in name
            changed.writestr(name, (folder / "inputs").read_bytes() if swap else whole.read(name))


def bert():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "pump", "is", "hot", "well"]
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=48, id2label={0: "calm", 1: "alarm"}, **TINY
    )
    config.initializer_range = 0.3
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    for part in (model, tokenizer):
        part.save_pretrained(folder / "bert")
    scores = model(**tokenizer("The pump is HOT!", return_tensors="pt")).logits.softmax(1)
    (folder / "bert.score").write_text(str(float(scores[0, 1])))


def efficient():
    """A small ViT behind EfficientNet's processor, which has the most unusual options."""
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=4, **TINY)
    config.initializer_range = 0.2
    processor = transformers.EfficientNetImageProcessorPil(
        size={"height": 32, "width": 32},
        rescale_offset=True,
        rescale_factor=1 / 127.5,
        image_mean=[0.1, 0.0, -0.1],
        image_std=[0.9, 0.8, 0.7],
    )
    for part in (transformers.ViTForImageClassification(config), processor):
        part.save_pretrained(folder / "efficient")


def resnet18():
    """With trained weights, from FOLDER/weights.npz."""
    nn, weights = torch.nn, np.load(folder / "weights.npz")

    def conv(name, norm, stride=1):
        outputs, inputs, side, _ = weights[f"{name}.weight"].shape
        pair = (
            nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False),
            nn.BatchNorm2d(outputs),
        )
        return nn.Sequential(*map(filled, pair, (name, norm)))

    def filled(layer, name):
        layer.load_state_dict({k: torch.tensor(weights[f"{name}.{k}"]) for k in layer.state_dict()})
        return layer

    class Block(nn.Module):
        def __init__(self, name, stride):
            super().__init__()
            self.first = conv(f"{name}.conv1", f"{name}.bn1", stride)
            self.second = conv(f"{name}.conv2", f"{name}.bn2")
            shortcut = (f"{name}.downsample.0", f"{name}.downsample.1", stride)
            self.shortcut = conv(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    model = nn.Sequential(
        *(conv("conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(
            Block(f"layer{a}.{b}", 2 if a > 1 and not b else 1)
            for a in (1, 2, 3, 4)
            for b in (0, 1)
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), filled(nn.Linear(512, 1000), "fc")),
    )
    save(model.eval(), "resnet18.pt2", 224)


torch.manual_seed(0)
with torch.no_grad():
    for wanted in sys.argv[2:]:
        globals()[wanted]()
