"""Groups a graph's operators into layers, which are quantised or left in float as a whole.

A layer is an operator with weights, and those without that follow it. What comes after the last
layers belongs to none and always stays in float. That is where a detector puts boxes beside
scores, and no single scale suits both.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Fewer weights than this are arithmetic, such as the weighted sum that decodes a YOLO's boxes.
LEAST_WEIGHTS = 64
MACS_PER_CONVERSION = 50  # What changing one element's type and layout takes, as profiled.
DATA_MOVING_OPS = frozenset({"Concat", "Pad", "Reshape", "Slice", "Transpose"})


@dataclass(frozen=True)
class Op:
    """One operator of a graph, in any model format."""

    name: str
    kind: str  # As ONNX spells it, where that matters here.
    inputs: tuple[str, ...]  # Without the constants.
    outputs: tuple[str, ...]
    weights: int = 0
    macs: int = 0  # Multiply-adds.
    sizes: tuple[int, int] = (0, 0)  # The elements of its input and its output, if it has weights.


@dataclass(frozen=True)
class Layer:
    """An operator with weights, `core`, and the operators without weights that go with it."""

    core: Op
    others: tuple[Op, ...]

    @property
    def name(self) -> str:
        return self.core.name


@dataclass(frozen=True)
class Share:
    """A layer's part of the whole model."""

    weights: float
    macs: float

    def __add__(self, other: "Share") -> "Share":
        return Share(self.weights + other.weights, self.macs + other.macs)


def find_layers(ops: Sequence[Op]) -> list[Layer]:
    """Groups operators into layers. `ops` must be in the order in which they run."""
    cores = {index for index, op in enumerate(ops) if op.weights >= LEAST_WEIGHTS}
    cores = cores or {index for index, op in enumerate(ops) if op.weights}  # A tiny model.
    next_core = _next_cores(ops, cores)
    owner_of_tensor: dict[str, int] = {}
    members: dict[int, list[Op]] = defaultdict(list)
    for index, op in enumerate(ops):
        before = [owner_of_tensor[name] for name in op.inputs if name in owner_of_tensor]
        owner = index if index in cores else max(before, default=None)
        if owner is not None:
            owner_of_tensor |= dict.fromkeys(op.outputs, owner)
        elif op.kind in DATA_MOVING_OPS:  # Between the input and the first layer.
            owner = next_core.get(index)
        if owner is not None and index not in cores and index in next_core:
            members[owner].append(op)
    return [Layer(ops[index], tuple(members[index])) for index in sorted(cores)]


def shares(layers: Sequence[Layer]) -> dict[str, Share]:
    weights = sum(layer.core.weights for layer in layers)
    macs = sum(layer.core.macs for layer in layers)
    return {x.name: Share(x.core.weights / weights, x.core.macs / macs) for x in layers}


def float_order(
    layers: Sequence[Layer], error: Mapping[str, float], weight_price: float
) -> list[str]:
    """Ranks the layers by the error that leaving each in float saves, over what that costs.

    It costs size, work, and the conversions before and after. Two float layers in a row need none
    between them, so a layer becomes cheaper once its neighbour is chosen.
    """
    share, macs = shares(layers), sum(layer.core.macs for layer in layers)
    owner = {name: it.name for it in layers for op in (it.core, *it.others) for name in op.outputs}
    feeder = {it.name: owner.get(next(iter(it.core.inputs), "")) for it in layers}
    left, order = {it.name: it for it in layers}, list[str]()
    fed_by: set[str | None] = set()  # The layers that feed one that is chosen.

    def worth(name: str) -> float:
        taken, given = left[name].core.sizes
        converted = taken * (feeder[name] in left) + given * (name not in fed_by)
        time = share[name].macs + MACS_PER_CONVERSION * converted / macs + 1 / len(layers)
        return error[name] / (weight_price * share[name].weights + time / 2)

    while left:
        order.append(best := max(left, key=worth))
        fed_by.add(feeder[best])
        del left[best]
    return order


def _next_cores(ops: Sequence[Op], cores: set[int]) -> dict[int, int]:
    """Maps each operator that leads to a layer to the first such layer, both by index."""
    found: dict[int, int] = {}
    fed_by_tensor: dict[str, int] = {}
    for index, op in reversed(list(enumerate(ops))):
        after = [fed_by_tensor[name] for name in op.outputs if name in fed_by_tensor]
        core = index if index in cores else min(after, default=None)
        if core is not None:
            found[index] = core
            fed_by_tensor |= dict.fromkeys(op.inputs, core)
    return found
