"""Opens a language model: a checkpoint, which is converted, or a GGUF file as it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from edgefleet_builder.generation.convert import Checkpoint
from edgefleet_builder.generation.gguf_file import Facts, read_facts
from edgefleet_builder.generation.stored import checksums, code_of, stored
from edgefleet_builder.generation.vocabulary import named_token, optional
from edgefleet_builder.importing import Found
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin
from edgefleet_targets.chat.spec import Sampling

MODEL, FACTS = "model.gguf", "facts.json"
USUAL_CONTEXT = 4096
_SAMPLING = {"repetition_penalty": "repeat_penalty"} | {it: it for it in Sampling.__struct_fields__}


@dataclass(frozen=True)
class ChatSource:
    path: Path  # A GGUF file.
    digest: str  # Of that.
    facts: Facts
    origin: Origin
    template: str | None
    end_tokens: tuple[int, ...]
    sampling: Sampling
    checkpoint: Checkpoint | None = None


def open_chat_source(
    found: Found, context: int | None, progress: Progress, *, rebuild: bool = False
) -> ChatSource:
    def origin(digest: str) -> Origin:
        where = found.location
        return Origin(location=where, kind=found.kind, sha256=digest, revision=found.revision)

    if found.kind == "gguf":
        facts, digest = read_facts(found.path), digest_of_file(found.path)
        return ChatSource(
            found.path, digest, facts, origin(digest), facts.template, facts.end_tokens, Sampling()
        )
    if found.kind != "transformers":
        raise InputError(f"{found.location} is neither a checkpoint in safetensors nor GGUF.")
    checkpoint = Checkpoint(folder := found.path)
    files = [*checkpoint.files, folder / "config.json", folder / "tokenizer.json"]
    if missing := next((it for it in files if not it.is_file()), None):
        raise InputError(f"{found.location} lacks {missing.name}.")
    digest = digest_of("".join(map(digest_of_file, files)).encode())
    is_short = (context or USUAL_CONTEXT) <= checkpoint.short_context

    def convert(entry: Path) -> None:
        progress.say("converting to GGUF")
        checkpoint.convert(entry / MODEL, is_short=is_short)
        (entry / FACTS).write_bytes(msgspec.json.encode(read_facts(entry / MODEL)))

    roles = [named_token(folder, it) for it in ("bos", "eos", "unk")]
    key = digest, roles, is_short, code_of("convert", "vocabulary", "gguf_file")
    entry = stored("converted", key, convert, rebuild=rebuild)
    facts = msgspec.json.decode((entry / FACTS).read_bytes(), type=Facts)
    settings = optional(folder / "generation_config.json")
    listed = (it.get("eos_token_id") for it in (settings, checkpoint.config))
    ends: list[Any] = [end for it in listed for end in (it if isinstance(it, list) else [it])]
    known = (it for it in (*facts.end_tokens, *ends) if it in range(facts.vocabulary))
    given = {ours: settings[theirs] for theirs, ours in _SAMPLING.items() if theirs in settings}
    try:
        sampling = msgspec.convert(given, Sampling)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder}/generation_config.json: {error}.") from error
    return ChatSource(
        entry / MODEL,
        checksums(entry)[MODEL],
        facts,
        origin(digest),
        _template(folder),
        tuple(dict.fromkeys(known)),
        sampling,
        checkpoint,
    )


def _template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return read_text(file)
    given = optional(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(given, list):
        return next((it.get("template") for it in given if it.get("name") == "default"), None)
    return given
