"""Works out the pipeline of a model of text, from the spec, the model and its tokenizer."""

from pathlib import Path

from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.spec.tensors import batch_of
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.inputs.text import load_tokenizer
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.pipeline_spec import Role, TextSpec

USUAL_LENGTH = 512
ROLES: dict[str, Role] = {
    **dict.fromkeys(("input_ids", "input_word_ids", "token_ids"), "ids"),
    **dict.fromkeys(("attention_mask", "input_mask", "padding_mask"), "mask"),
    **dict.fromkeys(("token_type_ids", "input_type_ids", "segment_ids"), "types"),
}


def takes_tokens(source: Source) -> bool:
    return any(ROLES.get(info.name) == "ids" for info in source.inputs)


def find_tokenizer(spec: Spec, folder: Path, source: Source) -> Path | None:
    """Returns the tokenizer's file, or None if the model is not given text."""
    if spec.text is None and (build_task(spec.task).is_raw or not takes_tokens(source)):
        return None
    if spec.text and spec.text.tokenizer:
        return locate(spec.text.tokenizer, folder, "the tokenizer")
    if source.config.tokenizer is None:
        raise InputError(
            'The model takes tokens, but has no tokenizer. Set tokenizer = "tokenizer.json" under '
            '[text], or use task = "tensor" to send it tokens yourself.'
        )
    return source.config.tokenizer


def text_pipeline(spec: Spec, path: Path, source: Source, tokenizer: Path) -> PipelineSpec:
    if spec.input is not None or build_task(spec.task).needs_pictures:
        raise InputError(f"{path}: this model takes text, so it has no [input] and finds no boxes.")
    return PipelineSpec(
        task=spec.task,
        inputs=source.inputs,
        outputs=source.outputs,
        text=_text_spec(spec, source, tokenizer),
        batch=batch_of(source.inputs[0], rank=1),
        output=build_task(spec.task).output_spec(spec, path, source),
    )


def _text_spec(spec: Spec, source: Source, file: Path) -> TextSpec:
    try:
        tokenizer = load_tokenizer(file)
    except ModelError as error:
        raise InputError(f"{error} Give the model's tokenizer.json.") from error
    padding = (tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
    pad_id = next((number for number in padding if number is not None), 0)
    return TextSpec(_roles(source), _max_length(spec, source), pad_id)


def _roles(source: Source) -> dict[str, Role]:
    roles = {}
    for info in source.inputs:
        role = ROLES.get(info.name, "ids" if len(source.inputs) == 1 else None)
        if role is None or len(info.shape) not in (1, 2):
            raise InputError(
                f"The input {info} is not a row of tokens. A model of text takes input_ids, and "
                "perhaps attention_mask and token_type_ids."
            )
        roles[info.name] = role
    return roles


def _max_length(spec: Spec, source: Source) -> int:
    fixed, asked = source.inputs[0].shape[-1], spec.text and spec.text.max_length
    if fixed > 0 and asked and asked > fixed:
        raise InputError(f"max_length is {asked}, but the model takes {fixed} tokens.")
    return asked or (fixed if fixed > 0 else source.config.max_length or USUAL_LENGTH)
