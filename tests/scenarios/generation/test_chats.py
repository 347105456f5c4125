"""What callers get from a language model, and which devices get one."""

import json
import re
import socket
import time
from contextlib import closing, nullcontext
from functools import partial
from itertools import accumulate
from select import select as readable

import openai
import pytest
from msgspec.structs import replace
from sqlmodel import select

from edgefleet_agent.api.admission import MAX_BODY_BYTES
from edgefleet_agent.serving.chat import answer_chat
from edgefleet_agent.serving.wire import Chat
from edgefleet_ota.release import read_release
from edgefleet_server.devices.placement import Placer
from edgefleet_server.store.tables.devices import Device
from edgefleet_targets.programs import Stream
from tests.support import language
from tests.support.callers import TRANSCRIBE, Callers
from tests.support.chats import CONTEXT, ENDLESS, in_schema
from tests.support.language import ANSWER, NAME
from tests.support.processes import OPERATOR, call
from tests.support.waiting import eventually

CIRCULAR = {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}, "$ref": "#/$defs/a"}


def test_it_answers_whole_and_as_a_stream(fleet):
    whole = fleet.ask()
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWER, "stop")
    *chunks, last = fleet.ask(stream=True, stream_options={"include_usage": True})
    assert "".join(it.choices[0].delta.content or "" for it in chunks) == ANSWER
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert last.usage.total_tokens == whole.usage.total_tokens > whole.usage.prompt_tokens
    assert [it.id for it in fleet.client.models.list()] == [NAME]


def test_a_stray_byte_in_an_answer_is_no_error(fleet):
    stray = language.tokenizer().token_to_id("¡")  # The byte A1, which begins no character.
    reply = fleet.ask(max_tokens=3, logit_bias={str(stray): 100})
    assert reply.choices[0].message.content == "\N{REPLACEMENT CHARACTER}" * 3


def test_limits_stops_seeds_and_schemas(fleet):
    def text(**options):
        choice = fleet.ask(**options).choices[0]
        return choice.message.content, choice.finish_reason

    assert text(stop=[" smooth"]) == ("Every pump runs", "stop")
    assert text(stop=["runs", " runs", "pump ran"]) == ("Every pump", "stop")
    assert text(stop="today; and") == (ANSWER, "stop")
    short, reason = text(max_completion_tokens=2)
    assert text(max_tokens=2, stop=ANSWER) == (short, "length")
    assert (ANSWER.startswith(short), short != ANSWER, reason) == (True, True, "length")
    first, again, other = (text(seed=it, max_tokens=40, **ENDLESS) for it in (-7, -7, 8))
    assert first == again != other
    shape = {"type": "object", "properties": {"state": {"enum": ["on", "off"]}}}
    shape |= {"required": ["state"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "pump", "schema": shape}}
    assert json.loads(text(response_format=wanted)[0]) in ({"state": "on"}, {"state": "off"})
    digits = in_schema({"type": "string", "pattern": r"^\d\s[\w\-]\.$"})
    assert re.fullmatch(r"\d\s[\w\-]\.", json.loads(text(**digits)[0]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"text": "x " * CONTEXT}, "context_length_exceeded", "context is 16,384 tokens"),
        ({"messages": []}, "bad_input", "messages"),
        ({"n": 2}, "bad_input", "n must be 1"),
        ({"tools": [{"type": "function"}]}, "bad_input", "no tools"),
        (in_schema({"type": "?"}), "bad_input", "refuses the request"),
        (in_schema({"type": "string", "pattern": r"^\S+$"}), "bad_input", "cannot keep to"),
        (in_schema(CIRCULAR), "bad_input", "llama.cpp"),
        (in_schema({"type": "string", "pattern": "^*$"}), "bad_input", "not valid"),
        (in_schema({"items": {"type": "number", "minimum": 5}}), "bad_input", "only for an int"),
        (in_schema({"properties": {"not": {"uniqueItems": True}}}), "bad_input", "uniqueItems"),
        (in_schema({"type": "integer", "minimum": 5, "maximum": 1}), "bad_input", "Nothing fits"),
    ],
)
def test_a_bad_chat_is_refused_with_its_reason(fleet, options, code, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        fleet.ask(stream=stream, **options)
    assert caught.value.code == code


@pytest.mark.parametrize("marker", language.MARKERS)
def test_a_marker_in_a_message_is_text(fleet, marker):
    assert fleet.ask(marker).usage.prompt_tokens > fleet.ask("a").usage.prompt_tokens + 3


def test_a_chat_that_a_shadow_wants_has_its_true_figures(fleet):
    """Or the gates would hold a new release against first tokens that seemed to cost nothing."""
    program, _ = read_release(fleet.folder / "r1")["x86-cpu"].open_program(on_cpu=True)
    ours, theirs = socket.socketpair()
    messages = [{"role": "user", "content": language.text(9, 30)}]
    body = memoryview(json.dumps({"messages": messages, "max_tokens": 2}).encode())
    with ours, theirs, closing(program.main.server):
        chat = Chat(with_predictions=True)
        answer, _ = answer_chat(program.main, chat, body, ours, Stream(), nullcontext)
        alone = program.main.predict(body)
    assert json.loads(answer.predictions)[0]["label"] == alone[0].label
    assert (answer.usage.prompt_tokens > 300, answer.usage.cached_tokens) == (True, 0)


def test_a_shared_prefix_is_computed_once_whatever_comes_between(fleet):
    start = language.text(5, 100)
    fleet.ask(f"{start} one")
    fleet.ask("Something else")
    fleet.agent.post(None, NAME, json={"messages": [{"role": "user", "content": "a"}]})
    tokens = fleet.ask(f"{start} two").usage.prompt_tokens
    assert tokens > 1000  # Far more than all other chats here have in common.
    eventually(
        lambda: any((it["cached_tokens"] or 0) > tokens - 9 for it in fleet.site.client.report())
    )


def test_no_figure_that_a_caller_can_read_confirms_a_guess_at_anothers_prompt(fleet):
    def counted():
        lines = fleet.agent.http.get(f"{fleet.agent.url}/metrics").text.splitlines()
        return [float(it.split()[-1]) for it in lines if it.startswith("edgefleet_agent_tokens")]

    def seen_for(guess):
        before, usage = counted(), fleet.ask(guess).usage
        *_, last = fleet.ask(guess, stream=True, stream_options={"include_usage": True})
        return usage, last.usage, [b - a for a, b in zip(before, counted(), strict=True)]

    fleet.ask("valve leaks motor hums tank")
    right, wrong = seen_for("valve leaks motor hums"), seen_for("valve hums motor leaks")
    assert right == wrong
    assert 2 * right[0].prompt_tokens in right[2]


def test_sound_that_fills_the_room_for_bodies_turns_no_chat_away(fleet):
    stall = partial(Callers(fleet.agent).stall, promised=MAX_BODY_BYTES, sent=MAX_BODY_BYTES - 1)
    with stall(path=TRANSCRIBE) as first, stall(path=TRANSCRIBE) as second:
        time.sleep(0.3)  # For the agent to read their last pieces.
        reply = fleet.client.with_options(max_retries=0).chat.completions.create(
            model=NAME, messages=[{"role": "user", "content": "a"}], temperature=0
        )
        assert reply.choices[0].message.content == ANSWER
        assert readable([first, second], [], [], 0)[0] == []  # Nor were they ended for it.


def test_two_are_answered_at_once_and_one_who_leaves_frees_its_place(fleet):
    streams = [fleet.ask(stream=True, **ENDLESS) for _ in range(2)]
    assert all(next(it).choices[0].delta.content for it in streams)
    for it in streams:
        it.close()
    assert fleet.ask().choices[0].message.content == ANSWER
    metrics = f"{fleet.agent.url}/metrics"
    eventually(
        lambda: (
            'ending="cancelled",model="chat",target="x86-cpu",version="1"} 2'
            in fleet.agent.http.get(metrics).text
        )
    )


def test_a_loop_counts_as_one_even_if_its_caller_leaves(fleet):
    with fleet.ask(stream=True, logit_bias={"50": 100}) as stream:
        assert any(
            count > 40 for count in accumulate(len(it.choices[0].delta.content) for it in stream)
        )
    eventually(
        lambda: 'ending="repeating"' in fleet.agent.http.get(f"{fleet.agent.url}/metrics").text
    )


def test_a_device_is_left_out_if_it_is_too_small_or_too_old(fleet):
    site = fleet.site
    folder = fleet.publish("9", context=32_768, concurrency=16)
    needed = read_release(folder)["x86-cpu"].manifest.memory_bytes
    assert needed > 16 * 32_768 * 512  # Two layers of 64 keys and values, in FP16.
    with site.server.fleet.write() as work:
        device = work.db.exec(select(Device)).one()
        hello, found = device.hello, device.hello.capabilities
        small = replace(found, hardware=replace(found.hardware, memory_bytes=needed))
        reasons = []
        for change in ({"capabilities": small}, {"features": ("task:classification",)}, {}):
            device.hello = replace(hello, **change)
            placed = Placer(work, NAME, "9").place(device)
            reasons.append("" if placed.choices else placed.why_not)
    assert ("MB of memory" in reasons[0], "newer agent" in reasons[1], reasons[2]) == (
        True,
        True,
        "",
    )


@pytest.mark.slow
def test_run_answers_a_file(fleet):
    (file := fleet.folder / "question.txt").write_text("Report\n")
    assert call(OPERATOR, "run", fleet.folder / "r1", file).stdout == f"{ANSWER}\n"
