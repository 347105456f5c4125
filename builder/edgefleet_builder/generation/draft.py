"""Writes a first spec for a language model."""

import os
from pathlib import Path

import jinja2

from edgefleet_builder.generation.source import USUAL_CONTEXT, open_chat_source
from edgefleet_builder.generation.texts import deal, held_questions, read_texts
from edgefleet_builder.importing import Found
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import locate


def render_draft(
    template: jinja2.Template,
    found: Found,
    keys: dict[str, str],
    data: Path | None,
    spec: Path,
    progress: Progress,
) -> str:
    """`keys` are the spec's name and source."""
    texts = read_texts(locate(str(data), Path(), "the data")) if data else None
    if texts and found.kind != "gguf":
        deal(texts, held_questions(texts))  # It refuses too little now, and not at the build.
    source = open_chat_source(found, None, progress)
    return template.render(
        **keys,
        facts=source.facts,
        has_template=bool(source.template),
        is_gguf=found.kind == "gguf",
        context=min(USUAL_CONTEXT, source.facts.context),
        sampling=source.sampling.given,
        data=data and os.path.relpath(data, spec.parent),
        has_questions=bool(texts and texts.questions),
    )
