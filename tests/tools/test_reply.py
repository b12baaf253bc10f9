"""The sorting of tokens into thinking, text and calls, however they are cut; and prompts against transformers'."""

import dataclasses
import itertools
import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.backends.contract import SampleRequest
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message, Sampling, join_deltas
from substrate.core.tools import Tool, ToolCall, ToolChoice
from substrate.tasks.generate import dialects, histories
from substrate.tasks.generate.calls import CallReader
from substrate.tasks.generate.grammar.guide import Grammar
from tests.support.schemas import reply_in, spelling_of
from tests.support.scripted import FUNCTIONS, TOOLS

VALUES = st.recursive(
    st.none() | st.integers() | st.text('{}[]"\\ é🙂<'), lambda x: st.lists(x) | st.dictionaries(st.text('}"a'), x)
)
ARGUMENTS = st.dictionaries(st.sampled_from(["name", "arguments", "}"]), VALUES, max_size=3)
SPELLINGS = {
    "qwen": '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>',
    "plain": '<tool_call>{"name": "f", "arguments": %s}</tool_call>',
    "mistral": '[TOOL_CALLS][{"name": "f", "arguments": %s}]',
    "llama": '<|python_tag|>{"type": "function", "name": "f", "parameters": %s}',
}


def sorted_out(reader, text, prompt=">", **options):
    chat = Conversation((), (Tool("f", parameters="{}"),), **options)
    request, encode = GenerateRequest("m", (chat,), tool_choice=ToolChoice(("f",))), reader.vocabulary.encode
    reply = reply_in(reader.form_for(request, encode(prompt, framed=False), 264), reader)
    parts = [reply.add(x, spelling_of(reader).output(x, first=False)) for x in encode(text, framed=False)]
    parts.append(reply.add(None, b""))
    deltas = [Delta(0, "", reasoning=each.reasoning, calls=each.calls) for each in parts]
    return (b"".join(each.text for each in parts) + reply.rest()).decode(), join_deltas(deltas)[0]


@given(st.lists(ARGUMENTS, min_size=1, max_size=3), st.lists(st.integers(0, 300), max_size=20))
def test_calls_are_read_alike_wherever_their_tokens_are_cut(calls, cuts):
    grammar = Grammar("", {}, head_pattern=dialects.HERMES.head_pattern)
    texts, reader = [json.dumps(each, ensure_ascii=False) for each in calls], CallReader(grammar)
    whole = "".join(SPELLINGS["qwen"] % text for text in texts).encode()
    places = [0, *sorted(cuts), len(whole) + 300]
    deltas = [Delta(0, "", calls=reader.read(whole[a:b])) for a, b in itertools.pairwise(places)]
    assert [(x.index, x.name, x.arguments) for x in join_deltas(deltas)[0].calls] == [
        (index, "f", text) for index, text in enumerate(texts)
    ]


@settings(max_examples=40)
@given(
    st.sampled_from(list(SPELLINGS)), st.lists(st.sampled_from(["<tool", "[TOOL", '{"name', " ", "\n", "é"])), ARGUMENTS
)
def test_text_that_only_looks_like_a_call_stays_text(readers, family, words, arguments):
    text, written = "".join(words), json.dumps(arguments, ensure_ascii=False)
    said, whole = sorted_out(readers[family], text)
    assert (said, whole.calls) == (text.lstrip(), ())
    text = "" if family == "llama" else text
    said, whole = sorted_out(readers[family], text + SPELLINGS[family] % written)
    assert (said, [each.arguments for each in whole.calls]) == (text.strip(), [written])


def test_a_run_of_blanks_is_not_searched_for_a_call_again_at_each_token(readers):
    class Counted(list):
        def __iter__(self):
            looks.append(1)
            return super().__iter__()

    chat, looks = Conversation((), (Tool("f"),)), []
    form = readers["plain"].form_for(GenerateRequest("m", (chat,), tool_choice=ToolChoice(("f",))), [62], 264)
    reply, text = (
        reply_in(dataclasses.replace(form, openers=Counted(form.openers)), readers["plain"]),
        b"a" + b"\n" * 300 + b"b",
    )
    assert b"".join(reply.add(byte, bytes([byte])).text for byte in text) == text
    assert len(looks) <= len(text)


def test_many_results_are_joined_without_copying_the_earlier_ones_each_time(monkeypatch):
    def counted(*contents, join=histories.join_content):
        copied.append(len(joined := join(*contents)))
        return joined

    copied, results = [], tuple(Message("tool", str(number), call_id="1") for number in range(300))
    monkeypatch.setattr(histories, "join_content", counted)
    (message,) = dialects.TAUGHT.adapt(Conversation(results)).messages
    assert message.content == "\n".join(f"<tool_response>\n{number}\n</tool_response>" for number in range(300))
    assert sum(copied) < 3 * len(message.content)


def test_thinking_that_the_prompt_began_is_apart_and_a_call_in_it_is_none(readers):
    said, whole = sorted_out(readers["qwen"], "\n<tool_call> é?\n</think>\n\nYes <think>", prompt="<think>\n")
    assert (whole.reasoning, said, whole.calls) == ("<tool_call> é?", "Yes <think>", ())


def test_a_message_that_is_continued_keeps_the_space_before_its_next_word(readers):
    assert sorted_out(readers["qwen"], " more", continue_final_message=True)[0] == " more"


@pytest.mark.parametrize(("prompt", "allowed"), [([259, 10], {260}), ([62], set(range(264)) - {259})])
def test_thinking_is_turned_off_though_the_template_cannot_do_that(readers, prompt, allowed):
    request = GenerateRequest("m", (Conversation((), thinking=False),))
    reply = reply_in(readers["qwen"].form_for(request, prompt, 264), readers["qwen"])
    assert set(range(264)).difference(*reply.shape(SampleRequest(0, Sampling())).banned) == allowed
    reply.add(min(allowed), b"")
    assert not reply.shape(SampleRequest(0, Sampling())).banned and reply.add(65, b"A").text.endswith(b"A")


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral"])
def test_a_conversation_with_tools_renders_as_in_transformers(readers, families, family):
    tools = tuple(Tool(x["name"], x["description"], json.dumps(x["parameters"])) for x in FUNCTIONS)
    calling = Message("assistant", "", calls=(ToolCall("1", "valve", '{"z": 1.5, "a": ["é", null]}'),), reasoning="Hm")
    conversation = Conversation((Message("user", "Go"), calling, Message("tool", "ok", call_id="1")), tools)
    id = (template := readers[family].template).dialect.adapt(conversation).messages[2].call_id
    call = {"id": id, "type": "function", "function": {"name": "valve", "arguments": {"z": 1.5, "a": ["é", None]}}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm"},
        {"role": "tool", "content": "ok", "tool_call_id": id},
    ]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(families[family])
    assert template.render(conversation) == tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)
