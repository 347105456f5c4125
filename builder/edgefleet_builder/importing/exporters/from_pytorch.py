"""A program that `torch.export.save` wrote."""

import zipfile
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import MODEL, OPSET, Probe, Request, UnsuitableError

TOOLS = ("torch", "onnxscript")


def export(request: Request) -> list[Probe]:
    with zipfile.ZipFile(request.source) as archive:
        if any("/aotinductor/" in name for name in archive.namelist()):
            raise UnsuitableError("it holds compiled code. Save it with torch.export.save.")
    program = torch.export.load(request.source)
    if not program.example_inputs:
        raise UnsuitableError("it was saved without its example inputs.")
    torch.manual_seed(0)
    examples = [
        program.example_inputs,
        tree_map_only(torch.Tensor, _varied, program.example_inputs),
    ]
    with torch.no_grad():
        module = program.module()
        probes = [(_tensors(it), _tensors(module(*it[0], **it[1]))) for it in examples]
    torch.onnx.export(program, f=MODEL, opset_version=OPSET, external_data=False)
    return probes


def _varied(tensor: Any) -> Any:
    """Examples are often all zeros, which would hide a wrong weight."""
    return torch.rand_like(tensor) if tensor.is_floating_point() else tensor


def _tensors(tree: Any) -> list[Any]:
    return [leaf.detach() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
