"""A model in llama-server, which batches its callers and keeps each slot's cache between chats."""

import os
import select
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httptools
import msgspec
import psutil

from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_targets.chat.spec import ChatSpec
from edgefleet_targets.runtimes.llama_cpp.process import ServerProcess
from edgefleet_targets.runtimes.llama_cpp.programs import SERVER, find_program, gpus, version_of

BATCH_TOKENS = 256  # Of a prompt, at a time. A cancellation and other callers wait for one batch.
POLL_SECONDS = 0.1  # Also between reads of an answer, as each takes the processor from the model.
LONGEST_POLL_SECONDS = 0.4  # In a long batch. After a second, the agent would take it for late.
SILENT_SECONDS = 120  # Until then, it counts as advancing for as long as it uses the processor.
# It reads nothing. The default one ends an answer with an error at any byte that is not UTF-8.
IDLE_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class _Progress(msgspec.Struct):
    cache: int = 0


class _Token(msgspec.Struct):
    id: int
    token: str = ""
    logprob: float | None = None


class _Listed(msgspec.Struct):
    top_logprobs: list[_Token] = []


class _Failure(msgspec.Struct):
    code: int = 500
    message: str = ""


class Event(msgspec.Struct):
    """A batch of the prompt, a token, or with `stop` the end. Also any other reply."""

    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    prompt: str = ""
    prompt_progress: _Progress | None = None
    completion_probabilities: list[_Listed] = []
    error: _Failure | None = None


_EVENTS = msgspec.json.Decoder(Event)


class _Reply:
    """Collects what httptools parses."""

    def __init__(self) -> None:
        self.body, self.is_whole = b"", False

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.is_whole = True


class Server:
    """Calls may overlap. It stops with `close`, or once nothing refers to it."""

    def __init__(self, model: Path, spec: ChatSpec, processor: str, threads: int) -> None:
        program = find_program(SERVER)
        self.version = version_of(program)
        devices = gpus(program) if processor == "gpu" else ["none"]
        if not devices:
            raise UnavailableError("This build of llama.cpp finds no GPU.")
        arguments = _arguments(model, spec, devices[0], threads)
        self.process = ServerProcess([program, *arguments], spec.template)
        self.close = weakref.finalize(self, self.process.stop)
        try:
            self._await_ready(model)
        except BaseException:
            self.close()
            raise

    def ping(self) -> None:
        """Returns once it answers. A hang before that is no fault of the next input."""
        self._ask("/health", None)

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        """The prompt for a chat. A template may refuse one, as for the order of its roles."""
        asked = {"messages": messages, "chat_template_kwargs": variables}
        reply = self._ask("/apply-template", asked)
        if reply.error:
            raise InputError(f"The model's template refuses the chat: {reply.error.message[-300:]}")
        return reply.prompt

    def tokenise(self, text: str, *, add_start: bool = False) -> list[int]:
        reply = self._ask("/tokenize", {"content": text, "add_special": add_start})
        if reply.error:
            raise InputError(f"The text cannot be tokenised: {reply.error.message[-300:]}")
        return reply.tokens

    def complete(
        self,
        prompt: Sequence[int],
        slot: int,
        options: Mapping[str, Any],
        advance: Callable[[], None],
    ) -> Generator[Event, None, None]:
        """Closing the generator cancels the work. `advance` follows each run of events."""
        asked = {"prompt": prompt, "id_slot": slot, "stream": True, "return_progress": True}
        asked |= {"cache_prompt": True, "chat_parser": IDLE_PARSER}
        has_begun = is_writing = False
        lines = self._lines("/completion", asked | dict(options), advance, lambda: is_writing)
        for line in lines:
            if error := (event := _decode(line)).error:
                if has_begun:  # Its message may quote the answer, and ours may leave the device.
                    raise ModelError(f"llama.cpp failed in an answer, with code {error.code}.")
                is_callers = error.code < 500 or "json_schema" in options
                kind = InputError if is_callers else ModelError
                raise kind(f"llama.cpp refuses the request: {error.message[-300:]}")
            has_begun, is_writing = True, is_writing or bool(event.content)
            yield event

    def _ask(self, path: str, body: object) -> Event:
        return _decode(b"".join(self._lines(path, body, lambda: None, lambda: False)))

    def _lines(
        self, path: str, body: object, advance: Callable[[], None], is_paced: Callable[[], bool]
    ) -> Iterator[bytes]:
        try:
            data = b"" if body is None else msgspec.json.encode(body)
        except UnicodeEncodeError as error:
            raise InputError("The text is not valid Unicode.") from error
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        head += "Connection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        parser = httptools.HttpResponseParser(reply := _Reply())
        try:
            with self.process.connect() as link:
                link.sendall(head.encode() + data)
                while not reply.is_whole:
                    if is_paced():  # Only the end of the answer cuts this wait short.
                        (end := select.poll()).register(link, select.POLLRDHUP)
                        end.poll(1000 * POLL_SECONDS)
                    self._await_data(link.fileno(), advance)
                    if not (piece := link.recv(2**18)):
                        raise ConnectionResetError
                    parser.feed_data(piece)
                    *lines, reply.body = (reply.body + b"\n" * reply.is_whole).split(b"\n")
                    found = (it.removeprefix(b"data: ") for it in lines)
                    yield from (it for it in found if it.startswith(b"{"))
                    advance()
        except (ConnectionError, FileNotFoundError) as error:
            self.process.await_exit(0 if self.process.errors is not None else 1)
            raise ModelError(f"{SERVER} has stopped.") from error

    def _await_data(self, link: int, advance: Callable[[], None]) -> None:
        (waiting := select.poll()).register(link, select.POLLIN)
        deadline, used, seconds = time.monotonic() + SILENT_SECONDS, -1.0, POLL_SECONDS
        while not waiting.poll(1000 * seconds):
            seconds = min(2 * seconds, LONGEST_POLL_SECONDS)
            if used < (used := self.process.cpu_seconds()) and time.monotonic() < deadline:
                advance()

    def _await_ready(self, model: Path) -> None:
        while self.process.status is None:
            with suppress(ModelError):
                if not self._ask("/health", None).error:
                    return self.process.hide()
            time.sleep(0.02)
        said = " ".join(self.process.errors or ()).replace(f"{model.absolute().parent}/", "")
        raise ModelError(
            f"llama.cpp cannot load {model.name}, and ends with status {self.process.status}. "
            f"{said[:400]}"
        )


def _decode(line: bytes) -> Event:
    try:
        return _EVENTS.decode(line)
    except msgspec.MsgspecError as error:
        raise ModelError(f"This version of {SERVER} is not understood: {error}.") from error


def _arguments(model: Path, spec: ChatSpec, device: str, threads: int) -> list[str]:
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 2**10)
    options = {
        "--model": model.absolute(),
        "--ctx-size": spec.cache_tokens,
        "--parallel": spec.concurrency + 1,
        "--batch-size": BATCH_TOKENS,
        "--ubatch-size": BATCH_TOKENS,
        "--threads": threads or cores,
        "--threads-http": spec.concurrency + 3,
        "--device": device,
        "--gpu-layers": 0 if device == "none" else "all",
        "--fit": "off",  # It would shrink the context, or leave layers on the CPU.
        "--cache-ram": 0,  # These two would keep gigabytes of copies of the cache.
        "--ctx-checkpoints": 1,
        "--verbosity": 1,
    }
    flags = ["--kv-unified" if spec.is_one_cache else "--no-kv-unified"]
    flags += ["--swa-full", "--jinja", "--no-prefill-assistant"]
    flags += ["--offline", "--no-webui", "--no-slots"]
    return [*(str(it) for pair in options.items() for it in pair), *flags]
