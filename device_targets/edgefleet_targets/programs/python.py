"""The step `python`: calls the user's own function, before the main model or after a model.

Whatever the function raises, and whatever wrong thing it returns, becomes a ModelError. So the
release is blamed as for a failing model, and never the caller.
"""

import inspect
import json
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.inputs.arrays import to_inputs
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.preprocess.preprocessor import to_rgb
from edgefleet_targets.programs import AFTER, BEFORE, Item, Step, StepSpec, Stream
from edgefleet_targets.tasks import Prediction, Predictions, flattened, masks

MAX_PREDICTIONS = 1000
MAX_ANSWER_BYTES = 16 * 2**20
OWN_FIELDS = frozenset(Prediction.__struct_fields__) - {"extra"}


def load_code(path: Path) -> ModuleType:
    """Runs a file as a module. It writes no bytecode, and cannot hide or import its neighbours."""
    source, module = path.read_bytes(), ModuleType("")
    module.__name__, module.__file__ = f"edgefleet_step_{id(module)}", path.name
    vars(module)["print"] = partial(print, file=sys.stderr)  # Standard output may be JSON.
    sys.modules[module.__name__] = module  # A dataclass looks for its module there.
    with _failing_as_a_model(path.name, path.name):
        exec(compile(source, path.name, "exec", dont_inherit=True), vars(module))
    return module


class PythonStep(Step):
    """Its options name a function, or a class of which each session gets an instance."""

    def __init__(self, spec: StepSpec, model: Pipeline, code: Mapping[str, ModuleType]) -> None:
        super().__init__(spec, model)
        options = dict(spec.options)
        self._name = str(options.pop(BEFORE if spec.is_before else AFTER, ""))
        self._file, _, name = self._name.partition(":")
        found = getattr(code.get(self._file), name, None)
        if not callable(found):
            raise ModelError(f"{self._file} has no function or class {name!r}.")
        with self._guarded():
            self._function = _with_options(found, options)
            parameters = inspect.signature(self._function).parameters.values()
        needed = [it for it in parameters if it.default is it.empty]
        self._wants_input = sum(it.kind <= it.POSITIONAL_OR_KEYWORD for it in needed) > 1

    def run(self, item: Item, stream: Stream) -> Predictions:
        if self.spec.is_before:
            self._change_input(item)
            return item.predictions
        listed = json.loads(msgspec.json.encode(list(map(flattened, item.predictions))))
        given = [listed, self._plain(item.decoded)] if self._wants_input else [listed]
        with self._guarded():
            result = self._function(*given)
        try:
            return self._predictions(result, item.predictions)
        except (TypeError, ValueError, LookupError, RecursionError) as error:
            raise ModelError(f"The step {self._name} gave a wrong answer: {error}.") from error

    def _change_input(self, item: Item) -> None:
        given = self._plain(item.decoded)
        with self._guarded():
            result = self._function(given)
        if not isinstance(result, type(given)):
            raise ModelError(
                f"The step {self._name} must return {type(given).__name__}, as it was given, "
                f"and returned {type(result).__name__}."
            )
        try:
            decoded = self.model.input.decode(result)
            item.prepared = self.model.input.prepare(decoded)
        except (InputError, TypeError, ValueError) as error:
            raise ModelError(f"The step {self._name} gave a wrong input. {error}") from error
        if isinstance(decoded, Frame) and decoded[:2] != item.decoded[:2]:
            item.resized_by = self._name
        item.decoded = decoded

    def _plain(self, decoded: Any) -> Any:
        """A copy of the input, which the function may change: RGB pixels, a text or arrays."""
        if isinstance(decoded, Frame):
            return to_rgb(decoded)
        if isinstance(decoded, str):
            return decoded
        arrays = to_inputs(decoded, self.model.spec.sample_inputs)
        return {name: value.copy() for name, value in arrays.items()}

    def _predictions(self, result: object, before: Predictions) -> list[Prediction]:
        if not isinstance(result, list | tuple):
            raise TypeError(f"it must return a list of predictions, not {type(result).__name__}")
        text = json.dumps(result, allow_nan=False, default=_from_numpy)
        if len(result) > max(MAX_PREDICTIONS, len(before)) or len(text) > MAX_ANSWER_BYTES:
            raise ValueError(
                f"the limit is {MAX_PREDICTIONS} predictions and {MAX_ANSWER_BYTES >> 20} MiB"
            )
        found = list(map(self._prediction, msgspec.json.decode(text, type=list[dict[str, Any]])))
        task, scores = self.model.task, [0, 1, *(it.score for it in before)]
        if task.has_classes and any(not min(scores) <= it.score <= max(scores) for it in found):
            raise ValueError("a score lies between 0 and 1")
        if any(it.box and (it.box[0] > it.box[2] or it.box[1] > it.box[3]) for it in found):
            raise ValueError("a box is [left, top, right, bottom]")
        if any(it.mask and not masks.is_valid(it.mask) for it in found):
            raise ValueError("a mask is COCO's compressed run lengths, as {size, counts}")
        if task.reply(found) is None:
            raise ValueError(f"it holds no {task.reply_key or 'answer'}")
        return found

    def _prediction(self, fields: dict[str, Any]) -> Prediction:
        own = {key: fields.pop(key) for key in OWN_FIELDS & fields.keys()}
        if "index" not in own:
            labels = self.model.task.labels
            own["index"] = labels.index(own["label"]) if own.get("label") in labels else -1
        return msgspec.convert(own | {"extra": fields or None}, Prediction)

    def _guarded(self) -> Any:
        return _failing_as_a_model(f"The step {self._name}", self._file)


def _with_options(found: Any, options: dict[str, Any]) -> Any:
    return found(**options) if inspect.isclass(found) else partial(found, **options)


@contextmanager
def _failing_as_a_model(what: str, file: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == file]
        where = f" at line {lines[-1]}" if lines else ""
        said = f"{type(error).__name__}: {error}"[:300].rstrip(". :")
        raise ModelError(f"{what} failed{where}, with {said}.") from error


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is no JSON value")
