"""A generator as data. The agent's main process reads these types, so nothing here is heavy."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_targets.profiles import Limits, Target

GENERATION, CHAT, LLAMA_CPP = "generation", "chat", "llama.cpp"  # The task, input and runtime.
MAX_CONCURRENCY = 16
MAX_TEMPLATE_CHARACTERS = 100_000
GPUS = ("tensorrt", "cuda", "rocm", "gpu")  # As targets name their processors.

Context = Annotated[int, msgspec.Meta(ge=256, le=2**20)]
Concurrency = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONCURRENCY)]
# The model ended it; one of the caller's stop sequences or its limit did; the context was full;
# it was cut off while it said the same again and again; the caller left.
Ending = Literal["finished", "stop_sequence", "max_tokens", "context", "repeating", "cancelled"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


class ContextError(InputError):
    """The prompt leaves no room for an answer."""

    code = "context_length_exceeded"


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is left out stays at the release's default, or else at llama.cpp's."""

    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=0, le=10**6)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repeat_penalty: Annotated[float, msgspec.Meta(gt=0, le=10)] | None = None

    @property
    def given(self) -> dict[str, float]:
        values = {key: getattr(self, key) for key in Sampling.__struct_fields__}
        return {key: it for key, it in values.items() if it is not None}


class ChatSpec(msgspec.Struct, frozen=True, kw_only=True):
    """All that is not weights or vocabulary, so a change to it sends a device only a manifest."""

    template: Annotated[str, msgspec.Meta(max_length=MAX_TEMPLATE_CHARACTERS)]
    system: str | None = None  # For a chat that has no system message of its own.
    context: Context  # In tokens, for each caller: the prompt and the answer.
    concurrency: Concurrency = 1
    known_tokens: int = 256  # Further cache for the known answers, so that they evict no chat.
    stop_tokens: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
    markers: tuple[str, ...] = ()  # The tokens that are not text. In a message they are.
    adds_start: bool = True  # Whether the tokenizer's own start token goes before a prompt.
    sampling: Sampling = Sampling()

    @property
    def is_one_cache(self) -> bool:
        """Whether its slots share a cache. Long chats in one would slow each other down."""
        return self.concurrency == 1

    @property
    def cache_tokens(self) -> int:
        """Separate caches are all of one size, so the known answers then take a whole context."""
        spare = self.known_tokens if self.is_one_cache else self.context
        return self.context * self.concurrency + spare


class Usage(msgspec.Struct, frozen=True, array_like=True):
    """The figures of one answer, without any of its text."""

    prompt_tokens: int
    cached_tokens: int  # Of the prompt, which were not computed again.
    tokens: int
    first_token_ms: float
    writing_ms: float  # From the first token to the last.
    ending: Ending


def generator_target(target: Target, memory_bytes: int = 0) -> Target | None:
    """The same hardware with llama.cpp as its runtime. None for an NPU, which that cannot use."""
    if target.processor != "cpu" and target.processor.lower() not in GPUS:
        return None
    return Target(
        name=target.name,
        description=f"The hardware of {target.name}, on llama.cpp.",
        rank=target.rank,
        runtime=LLAMA_CPP,
        processor="cpu" if target.processor == "cpu" else "gpu",
        precisions=("fp16",) if target.backend == "source" else ("mixed", "fp16"),
        backend="gguf",
        needs=replace(target.needs, runtime_version=None, memory_bytes=memory_bytes),
        limits=Limits(),
    )
