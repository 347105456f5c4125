"""Writes a first spec for a Whisper model."""

import os
from pathlib import Path

import jinja2

from edgefleet_builder.importing import Found
from edgefleet_builder.spec import locate
from edgefleet_builder.transcription.checkpoint import Checkpoint
from edgefleet_builder.transcription.clips import read_clips


def render_transcriber(
    template: jinja2.Template, found: Found, keys: dict[str, str], data: Path | None, spec: Path
) -> str:
    """`keys` are the spec's name and source."""
    if data:
        read_clips(locate(str(data), Path(), "the data"))  # It refuses now, and not at the build.
    checkpoint = Checkpoint(found)
    return template.render(
        **keys,
        weights=sum(checkpoint.config.weights),
        languages=len(checkpoint.speech.tokens.languages),
        data=data and os.path.relpath(data, spec.parent),
    )
