"""Exports a PyTorch program that `torch.export.save` wrote."""

import zipfile
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import MODEL, OPSET, Example, ExportRequest, UnsupportedModelError

TOOLS = ("torch", "onnxscript")


def export(request: ExportRequest) -> list[Example]:
    with zipfile.ZipFile(request.source) as archive:
        if any("/aotinductor/" in name for name in archive.namelist()):
            raise UnsupportedModelError("it holds compiled code. Save it with torch.export.save.")
    program = torch.export.load(request.source)
    if not program.example_inputs:
        raise UnsupportedModelError("it was saved without its example inputs.")
    torch.manual_seed(0)
    inputs = [
        program.example_inputs,
        tree_map_only(torch.Tensor, _randomised, program.example_inputs),
    ]
    with torch.no_grad():
        module = program.module()
        examples = [(_tensors(it), _tensors(module(*it[0], **it[1]))) for it in inputs]
    torch.onnx.export(program, f=MODEL, opset_version=OPSET, external_data=False)
    return examples


def _randomised(tensor: Any) -> Any:
    """Replaces a float tensor by random values.

    An example of all zeros would hide a wrong weight.
    """
    return torch.rand_like(tensor) if tensor.is_floating_point() else tensor


def _tensors(tree: Any) -> list[Any]:
    return [leaf.detach() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
