"""A chat as a model's input: its tokens, by the release's template and the model's tokenizer."""

import re
import secrets
from typing import Any

import numpy as np

from edgefleet_common.errors import InputError
from edgefleet_targets.chat.request import ChatRequest, read_chat
from edgefleet_targets.chat.spec import ChatSpec, ContextError
from edgefleet_targets.inputs import Input, Prepared
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.runtimes.llama_cpp.server import Server
from edgefleet_targets.tensors import Tensors

TOKENS = "tokens"
MOST_CHARACTERS_A_TOKEN = 32  # On average. A longer chat is refused before it is tokenised.


class ChatInput(Input):
    def __init__(self, spec: PipelineSpec, chat: ChatSpec, server: Server) -> None:
        super().__init__(spec, (), None)
        self._chat, self._server = chat, server
        self._markers = re.compile("|".join(map(re.escape, chat.markers)) or "(?!)")
        self._cut = secrets.token_hex(16)

    def decode(self, given: Any, pixel_format: str = "rgb") -> ChatRequest:
        return read_chat(given)

    def prepare(self, decoded: ChatRequest) -> Prepared:
        tokens = self.tokens(decoded)
        return Prepared({TOKENS: np.array(tokens)}, None, len(tokens))

    def check(self, batch: Tensors) -> None:
        raise InputError("A generator takes no tensors. Use /v1/chat/completions.")

    def tokens(self, request: ChatRequest) -> list[int]:
        """Raises ContextError if they leave no room for an answer."""
        context, messages = self._chat.context, self._messages(request)
        characters = sum(len(it["content"]) for it in messages) + len(request.answer_so_far)
        if characters > MOST_CHARACTERS_A_TOKEN * context:
            raise _too_long(f"{characters:,} characters", context)
        variables = {
            key: self._as_text(it) if isinstance(it, str) else it
            for key, it in (request.chat_template_kwargs or {}).items()
        }
        prompt = self._server.render(messages, variables)
        first, *rest = (prompt + self._as_text(request.answer_so_far)).split(self._cut)
        if len(rest) >= context:
            raise _too_long(f"over {len(rest):,} tokens", context)
        tokens = self._server.tokenise(first, add_start=self._chat.adds_start)
        tokens += [token for piece in rest for token in self._server.tokenise(piece)]
        if len(tokens) >= context:
            raise _too_long(f"{len(tokens):,} tokens", context)
        if not tokens:
            raise InputError("The chat holds nothing that this model's tokenizer reads.")
        return tokens

    def _messages(self, request: ChatRequest) -> list[dict[str, str]]:
        roles = ["system" if it.role == "developer" else it.role for it in request.messages]
        turns = list(zip(roles, (it.text for it in request.messages), strict=True))
        if self._chat.system and "system" not in roles:
            turns.insert(0, ("system", self._chat.system))
        return [{"role": role, "content": self._as_text(text)} for role, text in turns]

    def _as_text(self, text: str) -> str:
        """Cuts each marker in two, to be tokenised apart. So no message can end its own turn."""
        return self._markers.sub(lambda it: it[0][0] + self._cut + it[0][1:], text)


def _too_long(size: str, context: int) -> ContextError:
    return ContextError(
        f"The messages hold {size}, and this model's context is {context:,} tokens with the "
        "answer. Shorten them, or build the release with a larger context."
    )
