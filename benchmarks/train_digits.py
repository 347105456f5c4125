"""Trains a small network on log-mels. Run in PyTorch's environment: SAMPLES.npz SEED OUT.onnx"""

import sys

import numpy as np
import torch
from torch import nn

STEPS, BATCH = 600, 32


def block(inputs, outputs, stride):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


def main(samples, seed, out):
    torch.set_num_threads(1)
    torch.manual_seed(int(seed))
    features, labels = (torch.from_numpy(np.load(samples)[it]) for it in ("features", "labels"))
    network = nn.Sequential(
        *block(1, 16, 2), *block(16, 32, 2), *block(32, 48, 2), *block(48, 64, 1),
        nn.MaxPool2d((1, 13)), nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 5, 10),
    )  # fmt: skip
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.005, total_steps=STEPS)
    for _ in range(STEPS):
        picks = torch.randint(len(labels), (BATCH,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(features[picks, None]), labels[picks]).backward()
        optimiser.step()
        schedule.step()
    names = {"input_names": ["log_mel"], "output_names": ["logits"]}
    torch.onnx.export(network.eval(), (features[:1, None],), out, external_data=False, **names)


if __name__ == "__main__":
    main(*sys.argv[1:])
