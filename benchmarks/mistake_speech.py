"""The releases of the `mistakes` benchmark that transcribe: whisper-tiny, on spoken digits."""

import json
import shutil
from pathlib import Path

from edgefleet_builder.importing import find_source
from edgefleet_builder.progress import Progress
from tests.support.speech import WHISPER, digits


def whisper(folder):
    """Gives the arguments of a `Family`, from its target on."""
    clips = [it for it in digits("01") if it.stem.endswith("-5")]
    (folder / "plain").mkdir()
    for at, clip in enumerate(clips):
        shutil.copy(clip, folder / "plain" / f"{at}.wav")
    rows = "".join(f"plain/{at}.wav,{it.parent.name}\n" for at, it in enumerate(clips))
    (folder / "said.csv").write_text(f"path,text\n{rows}")

    shutil.copytree(find_source(WHISPER, Path(), Progress()).path, other := folder / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {word: (it + 1) % 50_000 for word, it in ids.items() if it < 50_000}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))

    spec = {"task": "transcription", "source": WHISPER, "transcription": {"language": "en"}}
    mistakes = {
        "German for English": {"transcription": {"language": "de"}},
        "a tokenizer numbered otherwise": {"source": "other"},
    }
    traffic = [it.read_bytes() for it in digits("2345")]
    return "x86-cpu", spec, "said.csv", "plain", traffic, mistakes
