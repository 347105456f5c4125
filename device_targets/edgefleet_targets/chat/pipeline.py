"""A loaded generator. As any pipeline it predicts, and besides that it writes whole answers."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_targets.chat.request import ChatRequest
from edgefleet_targets.chat.schemas import for_llama_cpp
from edgefleet_targets.chat.slots import Slots
from edgefleet_targets.chat.spec import LLAMA_CPP, Ending, Usage
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.chat import TOKENS, ChatInput
from edgefleet_targets.pipeline import Execution, Pipeline, PipelineSpec
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target
from edgefleet_targets.programs import CancelledError
from edgefleet_targets.runtimes.llama_cpp.server import Event, Server
from edgefleet_targets.tasks.generation import CHANCES, END, IDS, PIECES, Generation
from edgefleet_targets.tensors import Tensors

LISTED_TOKENS = 16
KEPT_SCHEMAS = 64
LONGEST_LOOP, LEAST_LOOPS, LEAST_LOOPED = 100, 3, 24  # In tokens, times and tokens.
RANDOM_SEED = 2**32 - 1  # To llama.cpp.


class Completion(NamedTuple):
    text: str
    usage: Usage


def _nothing(*_: object) -> None:
    pass


class ChatPipeline(Pipeline):
    """Up to its spec's `concurrency` of calls may overlap."""

    input: ChatInput

    def __init__(self, spec: PipelineSpec, server: Server) -> None:
        assert spec.chat is not None
        self.spec, self.chat, self.server = spec, spec.chat, server
        self.task, self.input = Generation(spec.output, ()), ChatInput(spec, spec.chat, server)
        self._slots = Slots(spec.chat)
        self._good_schemas: deque[int] = deque(maxlen=KEPT_SCHEMAS)  # Their hashes.

    def outputs(self, prepared: Prepared, advance: Callable[[], None] = _nothing) -> Tensors:
        prompt = prepared.tensors[TOKENS].tolist()
        with self._slots.lend(prompt, one_token=True) as slot:
            return self._likeliest(list(self.server.complete(prompt, slot, self._listing, advance)))

    @property
    def _ending_at_once(self) -> dict[str, Any]:
        return {"n_predict": 1, "logit_bias": [[self.chat.stop_tokens[0], 1000]]}

    @property
    def _listing(self) -> dict[str, Any]:
        """llama.cpp lists no probabilities if the token that it picks is half a character."""
        return self._ending_at_once | {"n_probs": LISTED_TOKENS}

    def _likeliest(self, events: Sequence[Event]) -> Tensors:
        stops = self.chat.stop_tokens
        if not (listed := [it for event in events for it in event.completion_probabilities]):
            raise ModelError("llama.cpp gave no probabilities.")
        top = listed[0].top_logprobs
        return {
            IDS: np.array([it.id for it in top]),
            PIECES: np.array([END if it.id in stops else it.token for it in top], object),
            CHANCES: np.exp([math.nan if it.logprob is None else it.logprob for it in top]),
        }

    def check_schema(self, request: ChatRequest, advance: Callable[[], None] = _nothing) -> None:
        """Raises InputError unless llama.cpp keeps to the request's JSON schema.

        It writes freely if it cannot parse its own grammar. Only then can it end at once.
        """
        if request.schema is None or (key := hash(repr(request.schema))) in self._good_schemas:
            return
        asked = self._ending_at_once | {"json_schema": for_llama_cpp(request.schema)}
        with self._slots.lend(prompt := self.chat.stop_tokens[:1], one_token=True) as slot:
            events = list(self.server.complete(prompt, slot, asked, advance))
        if any(it.stop_type == "eos" for it in events):
            raise InputError(
                "llama.cpp cannot keep to this JSON schema. Simplify its patterns or its limits."
            )
        self._good_schemas.append(key)

    def generate(
        self,
        request: ChatRequest,
        prompt: Sequence[int],
        on_text: Callable[[str], None] = _nothing,
        advance: Callable[[], None] = _nothing,
        on_outputs: Callable[[Tensors], None] | None = None,
    ) -> Completion:
        """Answers a chat, whose tokens are `prompt`.

        `advance` is called often while the work goes on. Either callback may raise CancelledError,
        and the answer then ends at once. `on_outputs` is first given what `outputs` would give,
        and the usage counts that work too.
        """
        self.check_schema(request, advance)
        room = self.chat.context - len(prompt)
        most = min(request.max_completion_tokens or request.max_tokens or room, room)
        draft = _Draft(len(prompt), "context" if most == room else "max_tokens", request.stops)
        options = self._options(request) | {"n_predict": most}

        def ask_first(tokens: Sequence[int], asked: dict[str, Any]) -> list[Event]:
            events = []
            for event in self.server.complete(tokens, slot, asked, advance):
                draft.note_cache(event)
                events.append(event)
            return events

        with self._slots.lend(prompt, one_token=False) as slot:
            try:
                if request.seed is not None and len(prompt) > 1:
                    # A repeat computes only its last token. So must the first time, to round alike.
                    ask_first(prompt[:-1], {"n_predict": 1})
                if on_outputs:
                    on_outputs(self._likeliest(ask_first(prompt, self._listing)))
                with closing(self.server.complete(prompt, slot, options, advance)) as events:
                    for event in events:
                        if text := draft.add(event, self.chat.stop_tokens):
                            on_text(text)
                        if draft.ending:
                            break
            except CancelledError:  # Few callers wait for the end of a loop, and a gate counts it.
                draft.ending = "repeating" if is_repeating(draft.tokens) else "cancelled"
        return draft.completion()

    def _options(self, request: ChatRequest) -> dict[str, Any]:
        given = {
            "seed": None if request.seed is None else request.seed % RANDOM_SEED,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "logit_bias": request.logit_bias and list(request.logit_bias.items()),
            "json_schema": for_llama_cpp(request.schema),
        }
        own = {key: it for key, it in given.items() if it is not None}
        return self.chat.sampling.given | request.given | own


@dataclass
class _Draft:
    """An answer while it is being written.

    It finds the stop sequences itself. At a limit, llama.cpp would lose what may begin one.
    """

    prompt_tokens: int
    limit: Ending  # How it ends if it uses all the tokens that it may.
    stops: Sequence[str]
    held: str = ""  # It may begin a stop sequence.
    ending: Ending | None = None
    cached: int | None = None
    count: int = 0
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)
    first: float | None = None

    def note_cache(self, event: Event) -> None:
        if event.prompt_progress and self.cached is None:
            self.cached = event.prompt_progress.cache

    def add(self, event: Event, stop_tokens: Sequence[int]) -> str:
        """Returns the text that the event adds."""
        self.note_cache(event)
        if event.prompt_progress:
            return ""
        self.first, self.count = self.first or time.perf_counter(), event.tokens_predicted
        self.tokens += event.tokens
        text = self.held + event.content
        if found := [at for it in self.stops if (at := text.find(it)) >= 0]:
            text, self.ending = text[: min(found)], "stop_sequence"
        elif event.stop_type == "eos" or any(it in stop_tokens for it in event.tokens):
            self.ending = "finished"  # llama.cpp does not know every stop token.
        elif event.stop:
            self.ending = "repeating" if is_repeating(self.tokens) else self.limit
        else:
            open_at = (
                at for at in range(len(text)) for it in self.stops if it.startswith(text[at:])
            )
            text, self.held = text[: (cut := next(open_at, len(text)))], text[cut:]
        self.pieces.append(text)
        return text

    def completion(self) -> Completion:
        if self.ending is None:
            raise ModelError("llama.cpp stopped in the middle of an answer.")
        now = time.perf_counter()
        times = 1000 * ((first := self.first or now) - self.began), 1000 * (now - first)
        usage = Usage(self.prompt_tokens, self.cached or 0, self.count, *times, self.ending)
        return Completion("".join(self.pieces), usage)


def is_repeating(tokens: Sequence[int]) -> bool:
    """Whether they end in the same run of tokens, again and again."""
    for period in range(1, LONGEST_LOOP + 1):
        tail = tokens[-(length := max(LEAST_LOOPS * period, LEAST_LOOPED)) :]
        if len(tail) == length and tail[period:] == tail[:-period]:
            return True
    return False


def open_chat(
    target: Target, model: Path, spec: PipelineSpec, *, on_cpu: bool, threads: int = 0
) -> tuple[ChatPipeline, Execution]:
    """Loads on the target's own processor or, with `on_cpu`, on this CPU whatever the target."""
    assert spec.chat is not None
    if (gap := missing_hardware(target)) and not on_cpu:
        raise UnavailableError(f"The target {target.name} {gap}.")
    stand_in = on_cpu and (gap is not None or target.processor != "cpu")
    processor = "cpu" if stand_in else target.processor
    server = Server(model, spec.chat, processor, threads)
    return ChatPipeline(spec, server), Execution(LLAMA_CPP, server.version, processor, stand_in)
