"""`/v1/audio/transcriptions`. The worker reads the sound, and this module only frames its text."""

import math
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from edgefleet_agent.api.admission import MAX_BODY_BYTES, Admission
from edgefleet_agent.api.open_ai.form import take_form
from edgefleet_agent.api.open_ai.models import Models
from edgefleet_agent.api.routes import json_reply
from edgefleet_agent.serving.call import Reply
from edgefleet_agent.serving.wire import Transcribe
from edgefleet_common.errors import InputError
from edgefleet_targets.speech.spec import SPEECH, TRANSCRIPTION, Prompt, Transcript
from edgefleet_targets.speech.subtitles import as_srt, as_vtt

_EXAMPLE = "curl -F model=NAME -F file=@speech.mp3"


class _Asked(msgspec.Struct):
    model: str
    language: Annotated[str, msgspec.Meta(max_length=35)] | None = None
    prompt: Prompt | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0  # It changes nothing.
    stream: bool = False


class Transcriptions:
    def __init__(self, models: Models, admission: Admission) -> None:
        self._models, self._admission = models, admission

    async def create(self, request: Request) -> Response:
        async with self._admission.read(request, MAX_BODY_BYTES) as body:
            assert isinstance(body, bytearray)
            asked = _read(
                take_form(body, request.headers.get("content-type", ""), "file", _EXAMPLE)
            )
            with self._admission.receiving(name := asked.model) as call:
                self._models.require(name, TRANSCRIPTION, SPEECH)
                question = Transcribe(asked.language, asked.prompt)
                reply = await self._admission.ask_with(name, call, request, question, body)
        return _framed(asked, reply)


def _read(fields: dict[str, list[str]]) -> _Asked:
    wanted = (it for key in fields if key.startswith("timestamp_granul") for it in fields[key])
    if set(wanted) - {"segment"}:
        raise InputError("Times are given only for each `segment`, and not for each word.")
    given = {key: it[-1] for key, it in fields.items() if it[-1]}
    try:
        return msgspec.convert(given, _Asked, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error)[:200]}. Send a form, as in {_EXAMPLE}") from error


def _framed(asked: _Asked, reply: Reply) -> Response:
    transcript = msgspec.json.decode(reply.body, type=Transcript)
    text, usage = transcript.text, {"type": "duration", "seconds": math.ceil(transcript.duration)}
    if asked.stream:
        events = (
            {"type": "transcript.text.delta", "delta": text},
            {"type": "transcript.text.done", "text": text},
        )
        lines = b"".join(b"data: %b\n\n" % msgspec.json.encode(it) for it in events)
        return Response(lines, media_type="text/event-stream")
    about = {
        "usage": usage,
        "model": asked.model,
        "version": reply.installed.version,
        "id": reply.id,
    }
    match asked.response_format:
        case "json":
            return json_reply({"text": text, **about})
        case "verbose_json":
            return json_reply({"task": "transcribe", **msgspec.structs.asdict(transcript), **about})
        case "text":
            return PlainTextResponse(f"{text}\n")
        case "srt":
            return PlainTextResponse(as_srt(transcript.segments))
        case "vtt":
            return PlainTextResponse(as_vtt(transcript.segments))
