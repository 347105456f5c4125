"""Runs in the pytorch environment: FOLDER NAME... Each writes one source, with random weights."""

import os
import sys
import zipfile
from pathlib import Path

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


def save(model, name):
    program = torch.export.export(
        model, (torch.zeros(2, 3, 24, 24),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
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


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model.config.return_dict = False
    torch.export.save(
        torch.export.export(model.eval(), (torch.zeros(1, 3, 224, 224),)), folder / "resnet50.pt2"
    )


torch.manual_seed(0)
with torch.no_grad():
    for wanted in sys.argv[2:]:
        globals()[wanted]()
