"""min_tokens, stop_token_ids, and answers that keep to a regex or to choices."""

import re

import pytest

from tests.support.admin import complete, ok
from tests.support.checkpoints import EOS, RECITAL
from tests.support.scripted import TOOLS

HELLO = [{"role": "user", "content": "hello"}]


def chat(http, model="tiny", **fields):
    return http.post("/v1/chat/completions", json={"model": model, "messages": HELLO, "seed": 1} | fields)


def texts(response):
    return [choice["message"]["content"] for choice in ok(response)["choices"]]


@pytest.mark.parametrize("least", [1, 7, 40])
def test_an_answer_ends_just_when_it_may(http, least):
    for fields in ({"logit_bias": {EOS: 100}}, {"logit_bias": {97: 100}, "stop_token_ids": [97]}):
        reply = ok(complete(http, "tiny", ignore_eos=False, max_tokens=99, min_tokens=least, **fields))
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (least + 1, "stop")
    assert texts(chat(http, logit_bias={97: 100}, stop="a", min_tokens=least)) == ["a" * least]


def test_neither_changes_the_tokens_before_the_end(http):
    assert texts(chat(http, "reciter", temperature=0, min_tokens=3)) == [RECITAL]
    assert texts(chat(http, "reciter", temperature=0, stop_token_ids=[ord("w")])) == [RECITAL.partition("w")[0]]
    (longer,) = texts(chat(http, "reciter", temperature=0, min_tokens=30, max_tokens=30))
    assert longer.startswith(RECITAL) and longer != RECITAL


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\w{2}", r"^(yes|no)$", r' ?\n[{\["]{5}\\"/[^\s\d]', "a/b\n漢{1,3} ", r"[\d.-]{4}", "(?i)ok", "a?"]
)
def test_every_answer_matches_its_regex(http, regex):
    for text in texts(chat(http, guided_regex=regex, n=8, temperature=2)):
        assert re.fullmatch(regex, text), text
        assert text.isascii() or "漢" in regex or "^\\s" in regex or "(?i)" in regex


def test_choices_are_plain_text_and_one_may_begin_another(http):
    choices = [" a", " a.", '"\\/\n', "<eot>", "🙂"]
    fields = {"structured_outputs": {"choice": choices}, "n": 48, "temperature": 2}
    assert set(texts(chat(http, **fields))) == set(choices)
    assert ok(complete(http, "tiny", guided_choice=["yes"]))["choices"][0]["text"] == "yes"


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 9, "max_tokens": 8},
        {"min_tokens": 1, "guided_regex": "a"},
        {"stop_token_ids": [264]},
        {"guided_regex": "(a"},
        {"guided_regex": "a\\"},
        {"guided_regex": "(?=a)b"},
        {"guided_regex": r"(a)\1"},
        {"guided_regex": "a", "tools": TOOLS},
        {"guided_regex": "a", "response_format": {"type": "json_object"}},
        {"guided_choice": ["b"], "guided_regex": "a"},
        {"guided_choice": []},
        {"structured_outputs": {"grammar": "a"}},
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(http, fields):
    response = chat(http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
