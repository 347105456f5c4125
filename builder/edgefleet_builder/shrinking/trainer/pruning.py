"""Removes channels with Torch-Pruning, and gives those that remain their old mean and spread.

With batch normalisation folded in, nothing else would make up for the inputs that a layer has lost.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch_pruning

from .network import Network

CHANNELS_AT_ONCE = 8  # Kernels work on whole vectors of channels.
MOST_GAIN = 4

Moments = Mapping[str, tuple[Any, Any]]  # The mean and deviation of each layer's channels.


def remove_channels(
    network: Network, ratio: float, gradients: Mapping[str, Any], fixed: Collection[str], probe: Any
) -> dict[str, Any]:
    """Returns the numbers of the channels that each layer with a bias has kept."""
    layers = network.layers
    pruner = torch_pruning.pruner.BasePruner(
        network.module,
        probe,
        torch_pruning.importance.GroupTaylorImportance(),
        pruning_ratio=ratio,
        ignored_layers=[layers[it] for it in fixed if it in layers],
        round_to=CHANNELS_AT_ONCE,
    )
    biases = {name: it.bias.data for name, it in layers.items() if it.bias is not None}
    for name, layer in layers.items():
        layer.weight.grad = gradients[name]
    for name, bias in biases.items():  # The ranking reads no bias, so each can carry its number.
        layers[name].bias.data = torch.arange(len(bias)).to(bias)
    pruner.step()
    kept = {name: layers[name].bias.data.long() for name in biases}
    for name, bias in biases.items():
        layers[name].bias.data = bias[kept[name]]
    return kept


def measure_moments(network: Network, inputs: Any) -> Moments:
    found = {}

    def note(name: str, _layer: Any, _inputs: Any, output: Any) -> None:
        found[name] = _moments(output)

    _run_with(note, network, inputs)
    return found


def restore_moments(network: Network, inputs: Any, old: Moments, kept: Mapping[str, Any]) -> None:
    """Corrects the layers in one run, so that each sees the corrections before it."""

    def correct(name: str, layer: Any, given: Any, output: Any) -> Any:
        if name not in kept:
            return output
        mean, spread = _moments(output)
        old_mean, old_spread = (it[kept[name]] for it in old[name])
        gain = ((old_spread + 1e-9) / (spread + 1e-9)).clamp(max=MOST_GAIN)
        layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.ndim - 1)))
        layer.bias.copy_((layer.bias - mean) * gain + old_mean)
        return layer.forward(*given)

    _run_with(correct, network, inputs)


def _moments(output: Any) -> tuple[Any, Any]:
    channels = output.transpose(0, 1).flatten(1)
    return channels.mean(1), channels.std(1)


def _run_with(hook: Callable[..., Any], network: Network, inputs: Any) -> None:
    hooks = [it.register_forward_hook(partial(hook, name)) for name, it in network.layers.items()]
    with torch.no_grad():
        network(inputs)
    for it in hooks:
        it.remove()
