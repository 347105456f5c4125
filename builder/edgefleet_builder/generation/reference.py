"""What Transformers makes of a checkpoint, as evidence from outside the conversion."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.generation.source import ChatSource
from edgefleet_builder.generation.stored import code_of, stored
from edgefleet_builder.importing.frameworks import EXPORTERS, INSTALLS, environment
from edgefleet_builder.progress import Progress
from edgefleet_builder.tool_environment import run_tool
from edgefleet_common.errors import InputError
from edgefleet_targets.chat.request import ChatRequest

ANSWERS, WEIGHTS = "answers.json", "weights.npz"
TIMEOUT_SECONDS = 6 * 3600


class Expected(msgspec.Struct, frozen=True):
    prompt: str
    tokens: list[int]
    next: list[tuple[int, float]]


@dataclass(frozen=True)
class Reference:
    answers: list[Expected | None]  # None where the template refuses the chat.
    weights: Path  # How much each matters, if a text was given.


def ask_transformers(
    source: ChatSource,
    template: str,
    chats: Sequence[ChatRequest],
    text: str,
    progress: Progress,
    *,
    rebuild: bool,
) -> Reference:
    assert source.checkpoint is not None
    request = {"template": template, "chats": chats, "text": text}
    where = {"source": str(source.checkpoint.folder)}

    def ask(entry: Path) -> None:
        progress.say("asking Transformers (the first time installs PyTorch)")
        with tempfile.TemporaryDirectory(prefix="edgefleet-") as name:
            shutil.copytree(EXPORTERS, Path(name, "exporters"))
            Path(name, "request.json").write_bytes(msgspec.json.encode(request | where))
            try:
                command = [str(environment("pytorch")), "-Esm", "exporters.language"]
                run_tool(command, "Transformers cannot run the model", Path(name), TIMEOUT_SECONDS)
            except RefusedError as error:
                raise InputError(str(error)) from error
            for file in (ANSWERS, WEIGHTS) if text else (ANSWERS,):
                shutil.move(Path(name, file), entry)

    # The checkpoint's own digest too, as a setting that the conversion passes over must show.
    digests = source.digest, source.origin.sha256
    key = digests, request, INSTALLS["pytorch"], code_of("../importing/exporters/language")
    entry = stored("references", key, ask, rebuild=rebuild)
    answers = msgspec.json.decode((entry / ANSWERS).read_bytes(), type=list[Expected | None])
    return Reference(answers, entry / WEIGHTS)
