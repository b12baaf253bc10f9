"""/v1/chat/completions through the stock client."""

import openai
import pytest

from tests.support.checkpoints import EOS, RECITAL

HELLO = [{"role": "user", "content": "Hello"}]
RECITAL_TOKENS = len(RECITAL.encode()) + 1


def ask(stock, model="reciter", messages=HELLO, **options):
    return stock.chat.completions.create(model=model, messages=messages, **{"temperature": 0} | options)


def streamed_text(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def test_an_answer_ends_at_any_of_the_models_end_tokens(stock):
    answer = ask(stock)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (RECITAL, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (14, RECITAL_TOKENS)
    other = ask(stock, logit_bias={EOS: 100})
    assert (other.choices[0].message.content, other.usage.completion_tokens) == ("", 1)


def test_a_stream_has_whole_characters_and_ends_with_exact_usage(stock):
    *chunks, last = ask(stock, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *RECITAL, None]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.total_tokens) == ([], 14 + RECITAL_TOKENS)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({"stop": "END"}, "Hi 🙂漢,wx", "stop"),
        ({"stop": ["nothing", "🙂漢", ""]}, "Hi ", "stop"),
        ({"stop": ["ENTER", "!?"]}, RECITAL, "stop"),
        ({"stop": "Hi there", "max_tokens": 2}, "Hi", "length"),
        ({"max_completion_tokens": 5}, "Hi ", "length"),
    ],
)
def test_stops_and_limits_cut_streams_and_whole_answers_alike(stock, options, text, finish):
    whole, chunks = ask(stock, **options).choices[0], list(ask(stock, stream=True, **options))
    assert (whole.message.content, whole.finish_reason) == (text, finish)
    assert (streamed_text(chunks), chunks[-1].choices[0].finish_reason) == (text, finish)


def test_without_max_tokens_an_answer_may_fill_the_context(stock):
    answer = ask(stock, "tiny", extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")


def test_a_seed_repeats_and_choices_differ(stock):
    def texts(**options):
        return [each.message.content for each in ask(stock, "tiny", temperature=1, max_tokens=30, **options).choices]

    three = texts(seed=1, n=3)
    assert len(set(three)) == 3
    assert texts(seed=1) == three[:1] != texts(seed=2)
    assert texts() != texts()
    chunks = list(ask(stock, "tiny", temperature=1, max_tokens=30, seed=1, n=3, stream=True))
    assert [streamed_text(chunks, index) for index in range(3)] == three


def test_logprobs_spell_the_answer_streamed_or_not(stock):
    whole = ask(stock, logprobs=True, top_logprobs=3, stop="END").choices[0].logprobs.content
    assert bytes(byte for entry in whole for byte in entry.bytes).decode() == "Hi 🙂漢,wx"
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in whole)
    choices = [chunk.choices[0] for chunk in ask(stock, logprobs=True, top_logprobs=3, stop="END", stream=True)]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == whole


def test_penalties_work_on_what_has_been_generated(stock):
    def tokens(**options):
        answer = ask(stock, "tiny", max_tokens=12, logit_bias={65: 100, 66: 90}, **options)
        return answer.choices[0].message.content

    assert tokens() == tokens(presence_penalty=0.1) == "A" * 12
    assert tokens(frequency_penalty=2).startswith("AAA")
    assert "B" in tokens(frequency_penalty=2)


def test_parts_the_developer_role_nulls_and_unknown_fields_are_accepted(stock):
    def logprob(messages, **options):
        return ask(stock, "tiny", messages, max_tokens=1, logprobs=True, **options).choices[0].logprobs.content

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    nulls = dict.fromkeys(["stop", "n", "seed", "top_p", "stream", "stream_options", "tools", "logit_bias", "top_k"])
    harmless = {"user": "x", "novelty": {"a": 1}, "response_format": {"type": "text"}, "tool_choice": "none"}
    expected = logprob([{"role": "system", "content": "a\nb"}])
    assert logprob([{"role": "developer", "content": parts}], extra_body=nulls | harmless) == expected


def test_a_repeated_prefix_comes_from_the_cache_and_changes_nothing(stock):
    messages = [{"role": "user", "content": "The same long beginning. " * 8}]
    first, second = (ask(stock, "tiny", messages, max_tokens=20, logprobs=True) for _ in range(2))
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == (second.usage.prompt_tokens - 1) // 16 * 16
    assert second.choices == first.choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("length", "max_tokens", "message"),
    [
        (3000, None, "has 3009 tokens; reciter takes 2048"),
        (2000, 40, "has 2009 tokens and asks for 40 more; reciter takes 2048"),
        (10_000_000, None, r"has at least \d+ tokens; reciter takes 2048"),
    ],
)
def test_a_prompt_past_the_context_gets_both_numbers_before_any_stream(stock, stream, length, max_tokens, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(stock, messages=[{"role": "user", "content": "a" * length}], max_tokens=max_tokens, stream=stream)
    assert caught.value.code == "context_length_exceeded"
