"""Pictures as a model's input: a file or a raw frame, through the pass in `preprocess`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray
from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.inputs import NO_TEXT, Input, Looks, Port, Prepared
from edgefleet_targets.inputs.arrays import to_inputs
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.preprocess import Frame, Geometry, Preprocessor
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.preprocess.preprocessor import resized_rgb
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import Tensors

DRAWN_SIDES = 480, 4096  # A drawing's longer side is brought between these.


class PictureInput(Input):
    def __init__(self, spec: PipelineSpec, ports: Sequence[Port], tokenizer: Path | None) -> None:
        super().__init__(spec, ports, tokenizer)
        assert spec.image is not None
        self._preprocessor = Preprocessor(
            **msgspec.structs.asdict(spec.image),
            layout=spec.layout,
            dtype=ports[0].artifact.dtype,
            quantisation=ports[0].artifact.quantisation,
        )

    def decode(self, given: Any, pixel_format: str = "rgb") -> Frame:
        if isinstance(given, str):
            raise InputError(NO_TEXT)
        if isinstance(given, Mapping):
            raise InputError("This model takes a picture, not named tensors.")
        return self._preprocessor.to_frame(given, pixel_format)

    def prepare(self, decoded: Frame) -> Prepared:
        tensor, geometry = self._preprocessor.with_geometry(decoded, yuv=decoded.yuv)
        return Prepared({self.ports[0].artifact.name: self._fill(tensor, self.ports[0])}, geometry)

    def draw(self, decoded: Frame, answer: Predictions) -> Image.Image:
        from edgefleet_targets.drawing import Canvas, scaled_view  # A device need not load fonts.

        size = decoded.height, decoded.width
        scale = min(max(*size, DRAWN_SIDES[0]), DRAWN_SIDES[1]) / max(size)
        height, width = (max(1, round(side * scale)) for side in size)
        image = Image.fromarray(resized_rgb(decoded, height, width))
        Canvas(image, scaled_view(size, (height, width))).predictions(answer, self.spec.output)
        return image

    def looks(self, prepared: Prepared) -> Looks | None:
        if prepared.geometry is None:
            return None
        return self._preprocessor.looks(picture_tensor(self.spec, prepared), prepared.geometry)

    def inspect(self, batch: Tensors) -> tuple[Geometry | None, Looks | None]:
        image, given = self._preprocessor.spec, to_inputs(batch, self.spec.inputs)
        first = {name: value[:1] if self.spec.batch else value for name, value in given.items()}
        geometry = place(image, *image.size)
        return geometry, self.looks(self.adopt(first, geometry))


def picture_tensor(spec: PipelineSpec, prepared: Prepared) -> NDArray[Any]:
    """A prepared picture, with a batch of one."""
    tensor = next(iter(prepared.tensors.values()))
    return tensor[:1] if spec.batch else tensor[None]
