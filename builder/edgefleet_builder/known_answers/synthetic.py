"""Generates inputs that hold none of the user's samples. Each part comes from one seed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.random import RandomState

from edgefleet_builder.data.samples import Dataset, Sample
from edgefleet_builder.known_answers.arrays import Distribution, default_distribution, draw_arrays
from edgefleet_builder.known_answers.figures import draw_figure
from edgefleet_builder.known_answers.pictures import draw_picture
from edgefleet_builder.known_answers.rows import draw_rows
from edgefleet_builder.known_answers.sounds import draw_sound
from edgefleet_targets.inputs.text import encode_text, load_tokenizer
from edgefleet_targets.pipeline import PipelineSpec

MAX_PARTS = 6
TRIES_FOR_A_WORD = 20

Seeds = tuple[int, ...]
InputGenerator = Callable[[Seeds], bytes]


def synthetic_dataset(spec: PipelineSpec, count: int, tokenizer: Path | None) -> Dataset:
    generate = input_generator(spec, tokenizer, {})
    suffix = (
        "json"
        if tokenizer or spec.rows
        else "jpg"
        if spec.image
        else "wav"
        if spec.audio
        else "npz"
    )
    samples = [
        Sample(f"synthetic-{n}.{suffix}", partial(generate, seeds_for(n))) for n in range(count)
    ]
    return Dataset(Path("synthetic inputs"), samples)


def input_generator(
    spec: PipelineSpec, tokenizer: Path | None, distributions: Mapping[str, Distribution]
) -> InputGenerator:
    if tokenizer:
        return partial(_draw_text, load_tokenizer(tokenizer))
    if spec.rows:
        return partial(draw_rows, spec.rows, spec.inputs, None)
    if spec.audio:
        return partial(draw_sound, spec.audio)
    if spec.image:
        return partial(draw_figure if spec.task == "pose" else draw_picture, spec.image.size)
    defaults = {info.name: default_distribution(info) for info in spec.inputs}
    return partial(draw_arrays, spec.sample_inputs, {**defaults, **distributions})


def seeds_for(number: int) -> Seeds:
    random = RandomState(number)
    return tuple(random.randint(2**31, size=random.randint(2, MAX_PARTS + 1)).tolist())


def mutate(seeds: Seeds, random: RandomState) -> Seeds:
    """Returns the seeds with one replaced or added."""
    at = random.randint(min(len(seeds) + 1, MAX_PARTS))
    return (*seeds[:at], random.randint(2**31), *seeds[at + 1 :])


def _draw_text(tokenizer: Any, seeds: Sequence[int]) -> bytes:
    """Makes a text from the model's vocabulary.

    Capitals and a full stop test the tokenizer's own rules.
    """
    words, capitals = [], (0, 0.5, 1)[seeds[0] % 3]
    for random in map(RandomState, seeds):
        for _ in range(random.randint(1, 4)):
            word = _word(tokenizer, random)
            words.append(word.capitalize() if random.rand() < capitals else word)
    return encode_text(" ".join(words) + ".")


def _word(tokenizer: Any, random: RandomState) -> str:
    for _ in range(TRIES_FOR_A_WORD):
        word: str = tokenizer.decode([random.randint(tokenizer.get_vocab_size())]).strip()
        if word.isalnum():
            break
    return word
