"""Checks the features and the float graphs against Transformers, from samples to scores."""

import shutil
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.generation.stored import code_of, stored
from edgefleet_builder.importing.export import MAX_RELATIVE_ERROR
from edgefleet_builder.importing.frameworks import EXPORTERS, INSTALLS, environment
from edgefleet_builder.progress import Progress
from edgefleet_builder.tool_environment import run_tool
from edgefleet_builder.transcription import known
from edgefleet_builder.transcription.checkpoint import Checkpoint
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_targets.sound.decoding import decode_sound
from edgefleet_targets.sound.windows import window_at
from edgefleet_targets.speech.network import FEATURES, Decoding
from edgefleet_targets.speech.pipeline import SpeechPipeline
from edgefleet_targets.tensors import relative_error

LOGITS = "logits.npy"
AT_ONCE, ONE_BY_ONE = 3, 5  # Tokens, so that both the mask and the cache count.


def check_against_transformers(
    checkpoint: Checkpoint, model: SpeechPipeline, progress: Progress, *, rebuild: bool
) -> None:
    audio, (name, text) = model.speech.audio, next(iter(known.SAID.items()))
    samples = decode_sound((known.FOLDER / name).read_bytes(), audio.sample_rate).samples
    said = model.input.tokenizer.encode(text).ids
    tokens = [model.speech.tokens.start, *said][: AT_ONCE + ONE_BY_ONE]
    request = {"rate": audio.sample_rate, "tokens": tokens}

    def ask(entry: Path) -> None:
        progress.say("asking Transformers (the first time installs PyTorch)")
        with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
            shutil.copytree(EXPORTERS, (folder := Path(scratch)) / "exporters")
            where = {"source": str(checkpoint.folder)}
            (folder / "request.json").write_bytes(msgspec.json.encode(request | where))
            np.save(folder / "sound.npy", samples)
            try:
                command = [str(environment("pytorch")), "-Esm", "exporters.whisper"]
                run_tool(command, "Transformers cannot run the model", folder)
            except RefusedError as error:
                raise InputError(str(error)) from error
            shutil.move(folder / LOGITS, entry)

    settings = list(map(digest_of_file, sorted(checkpoint.folder.glob("*processor_config.json"))))
    asked = checkpoint.origin.sha256, settings, request, digest_of(samples.tobytes())
    key = asked, INSTALLS["pytorch"], code_of("../importing/exporters/whisper")
    theirs = np.load(stored("references", key, ask, rebuild=rebuild) / LOGITS)[AT_ONCE - 1 :]
    features = model.features(window_at(samples, 0, audio.length))
    decoding = Decoding(model.decoder, model.runtime.infer({FEATURES: features[None]}))
    ours = [decoding.add(it) for it in (tokens[:AT_ONCE], *zip(tokens[AT_ONCE:], strict=True))]
    if not (off := relative_error(theirs, np.array(ours))) <= MAX_RELATIVE_ERROR:
        raise InputError(
            f"Its scores differ by {off:.1%} from those in Transformers, so its features or its "
            "layers are not those of OpenAI's Whisper. No other kind is supported."
        )
