"""Every habit and fault of a model's server, from a scripted one."""

import email.utils
import json
import socket
import threading
import time
from contextlib import nullcontext

import pytest

from helpers import write
from scripted import KEY, Failure, Raw, ScriptedServer, Stall, Streamed, Whole
from stitch_agents.jobs import JobError
from stitch_agents.llm import exchange
from stitch_agents.llm.choice import Endpoint, choose_models, settings_file
from stitch_agents.llm.client import TRIES, Client
from stitch_agents.llm.messages import (
    CancelledError,
    ContextOverflowError,
    EndpointError,
    Prompt,
    without_reasoning,
)

PROMPT = Prompt("Be brief.", "Say yes.", {"type": "object"})
TOO_LONG = Failure(400, "This model's maximum context length is 4096 tokens.")


class Waits(threading.Event):
    """Notes each wait, and skips it."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def wait(self, timeout=None):
        self.asked.append(timeout)
        return False


def ask(*replies, waits=None, **settings):
    with ScriptedServer(coder=replies) as server:
        reply = Client(server.endpoint(**settings), waits).complete("m", PROMPT)
    return reply, server.requests["coder"]


def test_a_stream_with_empty_chunks_gives_its_text_and_tokens():
    reply, (request,) = ask("yes " * 100)
    assert (reply.text, reply.prompt_tokens, reply.reply_tokens) == ("yes " * 100, 100, 10)
    assert request["authorization"] == f"Bearer {KEY}" and "n" not in request


def test_tokens_are_estimated_where_the_server_counts_none():
    reply, _ = ask(Streamed("x" * 400, reasoning="y" * 400, usage=False))
    assert reply.reply_tokens == 200 and reply.prompt_tokens > 0


@pytest.mark.parametrize(
    ("refusal", "dropped"),
    [
        ("Unsupported value: 'temperature' does not support 0.7", {"temperature"}),
        ("response_format of type json_schema is not supported", {"response_format"}),
        ("Unknown field: stream_options", {"stream_options"}),
        ("Your organization must be verified to stream", {"stream", "stream_options"}),
        ("Use 'max_completion_tokens' instead of 'max_tokens'", {"max_tokens"}),
        ("Bad request", {"max_tokens", "temperature", "response_format", "stream_options"}),
    ],
)
def test_a_refused_parameter_is_dropped_for_good(refusal, dropped):
    with ScriptedServer(coder=[Failure(400, refusal), "yes", "again"]) as server:
        client = Client(server.endpoint())
        assert [client.complete("m", PROMPT).text for _ in range(2)] == ["yes", "again"]
    first, second, third = server.requests["coder"]
    assert first.keys() - second.keys() == dropped and second == third
    assert ("max_completion_tokens" in second) == ("instead" in refusal)


def test_a_template_without_a_system_role_gets_one_message():
    _, (_, second) = ask(Failure(400, "System role not supported"), "yes")
    assert second["messages"] == [{"role": "user", "content": "Be brief.\n\nSay yes."}]


@pytest.mark.parametrize(
    "fault",
    [
        Failure(500),
        Failure(503),
        Failure(429),
        Stall,
        Streamed("half a rep", finish=None),
        Streamed("half a rep", finish="content_filter"),
        Raw("data: {not json\n\n"),
        Raw('data: {"error": {"message": "the engine died"}}\n\n'),
        Whole("a server that ignores stream"),
    ],
)
def test_a_passing_fault_is_retried(fault):
    reply, requests = ask(fault, "yes", stall_seconds=2 if fault is Stall else 60)
    assert reply.text == "yes" and len(requests) == 2


def test_retry_after_is_obeyed_as_seconds_and_as_a_date():
    waits, date = Waits(), email.utils.formatdate(time.time() + 200, usegmt=True)
    ask(*(Failure(429, headers={"Retry-After": wait}) for wait in ("7", date)), "y", waits=waits)
    assert waits.asked[0] == 7 and 100 < waits.asked[1] <= 200


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        (
            [Failure(401, f"Incorrect API key: {KEY}")],
            r"401 Unauthorized: Incorrect API key: \[key",
        ),
        ([Failure(404, "no such model")], "404 Not Found: no such model.*model's name"),
        ([Failure(429, "no credit", code="insufficient_quota")], "429 .*no credit"),
        ([Failure(429, headers={"Retry-After": "86400"})], "429 .*a wait of 86400 s"),
        ([Failure(502, "upstream")] * TRIES, f"502 Bad Gateway: upstream.*last of {TRIES} tries"),
        ([Failure(400, "nonsense")] * 2, "400 Bad Request: nonsense"),
        ([Stall] * TRIES, "stalled"),
    ],
)
def test_a_lasting_fault_names_its_status_and_cause(replies, words):
    with pytest.raises(EndpointError, match=words) as raised:
        ask(*replies, stall_seconds=0.1 if Stall in replies else 60)
    assert KEY not in str(raised.value)


def test_a_server_that_is_not_there_is_named_without_its_password():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        address = f"127.0.0.1:{ours.getsockname()[1]}/v1"
        with pytest.raises(EndpointError, match=f"at http://{address} could not be reached"):
            Client(Endpoint(f"http://me:secret@{address}")).complete("m", PROMPT)


def test_a_reply_that_reasoning_used_up_is_asked_for_again_with_more_room():
    reply, (first, second) = ask(Streamed(None, "length", reasoning="hmm"), "yes")
    assert reply.text == "yes" and reply.reply_tokens == 20
    assert second["max_tokens"] > first["max_tokens"]


def test_the_users_own_limit_is_never_raised():
    reply, (request,) = ask(Streamed("so f", "length"), reply_tokens=32)
    assert reply.is_cut_short and request["max_tokens"] == 32


def test_an_overflow_shrinks_the_reply_first_and_is_then_the_callers():
    _, (first, second) = ask(TOO_LONG, "yes")
    assert second["max_tokens"] < first["max_tokens"]
    with pytest.raises(ContextOverflowError, match=r"400 .*maximum context length"):
        ask(*[TOO_LONG] * 4)


def test_a_model_may_reason_in_silence_for_longer_than_it_may_stall(monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.01)
    reply, requests = ask(lambda _: time.sleep(0.5) or "late", "asked again")
    assert reply.text == "late" and len(requests) == 1


def test_an_abandoned_request_is_closed_and_its_tokens_count():
    with ScriptedServer(coder=[Stall] * TRIES) as server:
        with pytest.raises(EndpointError, match="stall-seconds") as raised:
            Client(server.endpoint(stall_seconds=1), Waits()).complete("m", PROMPT)
        assert server.hung_up.wait(30)
    assert len(server.requests["coder"]) == 2 and raised.value.tokens == 2 * 5
    reply, _ = ask(Streamed("x" * 400, finish=None), "yes", waits=Waits())
    assert (reply.prompt_tokens, reply.reply_tokens) == (5 + 100, 100 + 10)


@pytest.mark.parametrize(("counted", "is_cut"), [(4096, 1), (2051, 1), (1500, 1), (4500, 0)])
def test_a_prompt_that_the_server_cut_in_silence_is_too_long(counted, is_cut):
    with ScriptedServer(coder=[Streamed("yes", prompt_tokens=counted)]) as server:
        cut = pytest.raises(ContextOverflowError, match=f"only {counted} tokens")
        with cut if is_cut else nullcontext():
            assert Client(server.endpoint()).complete("m", Prompt("", "x" * 16_000)).text == "yes"


def test_content_may_be_a_list_of_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "a draft"}]}
    deltas = [
        {"delta": {"content": c}} for c in ([thinking], [{"type": "text", "text": "ye"}], "s")
    ]
    chunks = [*deltas, {"delta": {}, "finish_reason": "stop"}]
    reply, _ = ask(Raw("".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in chunks)))
    assert (reply.text, reply.reply_tokens) == ("yes", 3)


def test_a_request_above_the_rate_limit_is_made_smaller():
    too_large = Failure(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000")
    _, (first, second) = ask(too_large, "yes")
    assert second["max_tokens"] < first["max_tokens"]


def test_a_query_in_the_url_stays_a_query():
    with ScriptedServer(coder=["yes"]) as server:
        Client(Endpoint(f"{server.url}?api-version=2024-10-21", KEY)).complete("m", PROMPT)
    (request,) = server.requests["coder"]
    assert request["path"] == "/v1/chat/completions?api-version=2024-10-21"
    assert request["api-key"] == KEY


@pytest.mark.parametrize(
    "refusal",
    [
        "max_tokens is too large: 8192. This model supports at most 4096 completion tokens",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 4096]",
        "max_tokens: 8192 > 4096, which is the maximum allowed number of output tokens",
        "`max_tokens` must be less than or equal to `4096`",
    ],
)
def test_a_cap_on_reply_tokens_changes_nothing_else(refusal):
    reply, (first, second) = ask(Failure(400, refusal), Streamed("so f", "length"))
    assert second == first | {"max_tokens": 4096} and reply.is_cut_short


def test_cancelling_ends_the_wait_for_a_stalled_server():
    cancelled = threading.Event()
    with ScriptedServer(coder=[lambda _: cancelled.set() or Stall]) as server:
        client = Client(server.endpoint(), cancelled)
        with pytest.raises(CancelledError):
            client.complete("m", PROMPT)


@pytest.mark.parametrize(
    ("text", "answer"),
    [("<think>draft</think>\nfinal", "final"), ("draft</think>final", "final"), ("<think>dra", "")],
)
def test_drafts_in_a_reasoning_block_are_not_the_answer(text, answer):
    assert without_reasoning(text) == answer


def test_flags_beat_the_environment_which_beats_the_users_settings(monkeypatch, tmp_path):
    write(tmp_path / "pyproject.toml", '[tool.stitch.model]\nname = "theirs"\n')
    monkeypatch.chdir(tmp_path)
    assert choose_models() is None
    write(settings_file(), '[model]\nname = "a"\ncoder = "b"\nbase-url = "http://127.0.0.1:1/v1"\n')
    assert choose_models().names == {"planner": "a", "coder": "b", "verifier": "a"}
    monkeypatch.setenv("STITCH_MODEL", "c")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    chosen = choose_models(by_role={"planner": "d"})
    assert chosen.names == {"planner": "d", "coder": "c", "verifier": "c"}
    assert chosen.endpoint.api_key == KEY and KEY not in repr(chosen)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[model]\nname = "a"\n', "no server"),
        ('[model]\nname = "a"\nbase-url = "localhost:8000"\n', "must be like"),
        ('[model]\napi-key = "a"\n', "OPENAI_API_KEY"),
        ('[model]\ncoder = "a"\n', "for the planner"),
        ("[model]\nstall-seconds = 0\n", "greater than 0"),
        ("[model\n", "cannot be read"),
    ],
)
def test_a_bad_setting_is_named(text, words):
    write(settings_file(), text)
    with pytest.raises(JobError, match=words):
        choose_models()
