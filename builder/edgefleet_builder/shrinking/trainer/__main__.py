"""Runs the trainer: `python -m trainer prune|train REQUEST`.

On a failure, the last line that it prints is shown to the user.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from . import RATIOS, Request
from .losses import distance
from .network import Network
from .pruning import measure_moments, remove_channels, restore_moments

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 32 if DEVICE == "cuda" else 8
RATE = 2e-3  # The most that one step moves a bias, or a weight in the units of `_Scale`.
USUAL_INPUTS = 64  # Of a channel whose weights move by RATE, as a share of their size.
WARM_UP = 30  # Steps. Adam's first ones move every weight by the whole rate.
MOST_EPOCHS = 30
RANKING_BATCHES = 8
MEASURED_EXAMPLES = 32
HELD_BACK, CHECKS = 8, 8  # One picture in so many shows, so many times, whether training helps.
SLOWER = 3  # After a check that shows no gain.


class Trainer:
    def __init__(self, request: Request) -> None:
        self._request, self._model = request, onnx.load("model.onnx")
        probe = np.load("probe.npz")
        shape = (request.examples, *probe["input"].shape[1:])
        self._inputs = np.memmap("inputs", np.float16, "r", shape=shape)
        self._answers = np.memmap("answers", np.float32, "r").reshape(request.examples, -1)
        is_held = np.arange(request.examples) % request.pictures % HELD_BACK == 0
        self._held, self._learnt = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        self._grid, self._probe = (self._tensor(probe[it]) for it in ("grid", "input"))
        self._network = self._convert()
        self._network.check(torch.cat([self._probe, self._probe.flip(2)]), probe["outputs"])

    def prune(self) -> None:
        """Writes the model at each ratio, without the channels that move its answers least."""
        squares = dict.fromkeys(self._network.layers, 0)
        for inputs, answers in islice(self._batches(np.arange(len(self._inputs))), RANKING_BATCHES):
            # Against its own answers, an intact model would have no gradient at all.
            self._backward(inputs, answers.roll(1, 0))
            for name, layer in self._network.layers.items():
                squares[name] += _gradient(layer) ** 2
        gradients = {name: it**0.5 for name, it in squares.items()}
        inputs = self._tensor(self._inputs[:MEASURED_EXAMPLES])
        moments, fixed = measure_moments(self._network, inputs), self._request.fixed_layers
        for ratio in RATIOS:
            kept = remove_channels(network := self._convert(), ratio, gradients, fixed, self._probe)
            restore_moments(network, inputs, moments, kept)
            onnx.save(network.to_onnx(), f"{ratio}.onnx")

    def train(self) -> None:
        """The rate falls to zero as the time runs out, so any limit gives a finished model.

        Steps that do worse on the pictures held back are undone, and the next are smaller.
        """
        layers = list(self._network.layers.values())
        self._network.module.to(memory_format=torch.channels_last)
        for layer in layers:
            scale = _Scale(layer.weight)
            torch.nn.utils.parametrize.register_parametrization(layer, "weight", scale)
        weights = [it for layer in layers for it in layer.parameters()]
        optimiser = torch.optim.Adam(weights, betas=(0.9, 0.99), fused=True)
        best, top_rate = _Best(weights, self._held_back_distance), RATE
        start, seen, checks = time.time(), 0, 0
        for inputs, answers in self._batches(self._learnt):
            by_time = (time.time() - start) / max(self._request.deadline - start, 1e-3)
            done = max(by_time, seen / (MOST_EPOCHS * self._request.examples))
            if done * CHECKS >= checks + 1:
                checks = int(done * CHECKS)
                top_rate /= 1 if best.keep_or_go_back() else SLOWER
            if done >= 1:
                break
            share = min((seen / BATCH + 1) / WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
            optimiser.param_groups[0]["lr"] = top_rate * share
            self._backward(inputs, answers)
            if torch.nn.utils.clip_grad_norm_(weights, 1).isfinite():
                optimiser.step()
            seen += len(inputs)
        onnx.save(self._network.to_onnx(), "trained.onnx")
        Path("trained.json").write_text(json.dumps({"seen": seen, "device": DEVICE}))

    def _convert(self) -> Network:
        network = Network(self._model, self._request.outputs)
        network.module.to(DEVICE)
        return network

    def _backward(self, inputs: Any, answers: Any) -> None:
        self._network.module.zero_grad()
        self._distance(inputs, answers).backward()

    def _distance(self, inputs: Any, answers: Any) -> Any:
        return distance(self._request.loss, self._network(inputs), answers, self._grid)

    def _held_back_distance(self) -> float:
        held = self._held[: 4 * BATCH]
        batches = (self._batch(held[at : at + BATCH]) for at in range(0, len(held), BATCH))
        with torch.no_grad():
            return sum(float(self._distance(*it)) for it in batches)

    def _batches(self, among: Any) -> Iterator[tuple[Any, Any]]:
        random, size = np.random.RandomState(0), min(BATCH, len(among))
        while True:
            order = random.permutation(among)
            yield from map(self._batch, order[: len(order) // size * size].reshape(-1, size))

    def _batch(self, picks: Any) -> tuple[Any, Any]:
        return self._tensor(self._inputs[picks]), self._tensor(self._answers[picks])

    def _tensor(self, array: Any) -> Any:
        return torch.from_numpy(np.array(array, np.float32)).to(DEVICE)


class _Best:
    """The weights that have come nearest to the source so far."""

    def __init__(self, weights: list[Any], measure: Callable[[], float]) -> None:
        self._weights, self._measure = weights, measure
        self._least, self._kept = measure(), [it.detach().clone() for it in weights]

    def keep_or_go_back(self) -> bool:
        """Whether the weights are now the best. If not, the best take their place."""
        if is_better := (found := self._measure()) < self._least:
            self._least = found
        for own, kept in zip(self._weights, self._kept, strict=True):
            kept.copy_(own.data) if is_better else own.data.copy_(kept)
        return is_better


class _Scale(torch.nn.Module):  # type: ignore[misc]
    """Trains each channel's weights relative to their size.

    With batch normalisation folded in, those of one layer may differ a thousandfold. And nothing
    takes out the shift when all of a channel's weights move together, so many must move less.
    """

    def __init__(self, weight: Any) -> None:
        super().__init__()
        others = tuple(range(1, weight.ndim))
        size = weight.detach().square().mean(others, keepdim=True).sqrt() + 1e-12
        self._scale = size * math.sqrt(USUAL_INPUTS / weight[0].numel())

    def forward(self, relative: Any) -> Any:
        return relative * self._scale

    def right_inverse(self, weight: Any) -> Any:
        return weight / self._scale


def _gradient(layer: Any) -> Any:
    return torch.zeros_like(layer.weight) if layer.weight.grad is None else layer.weight.grad


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    trainer = Trainer(Request(**json.loads(Path(sys.argv[2]).read_text())))
    {"prune": trainer.prune, "train": trainer.train}[sys.argv[1]]()
