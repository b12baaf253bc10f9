"""A real model, held to schemas and to calls."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.schemas import CASES, WORD, asking, check, record


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=pytest.mark.full)])
def test_every_answer_fits_its_schema(stock, rounds):
    def ask(question, seed):
        (choice,) = stock.chat.completions.create(model="chat", **asking(question, seed)).choices
        assert choice.finish_reason == "stop", choice.message.content
        check(question, json.loads(choice.message.content))

    with ThreadPoolExecutor(20) as pool:
        assert len(list(pool.map(lambda case: ask(*case), itertools.product(CASES, range(rounds))))) == 20 * rounds


def test_a_model_that_knows_no_tools_calls_one_and_reads_its_result(stock):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": record(city=WORD)}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"model": "chat", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
    asked = stock.chat.completions.create(tool_choice=tools[0], **fields).choices[0].message
    assert json.loads(asked.tool_calls[0].function.arguments) == {"city": "Paris"}
    messages += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Sunny, 23 degrees."}]
    assert "23" in stock.chat.completions.create(tool_choice="none", **fields).choices[0].message.content


def test_optional_arguments_come_in_the_models_order_whatever_the_schemas_is(stock):
    number, messages = {"type": "integer"}, []
    parameters = record(["end_line", "start_line"], end_line=number, path=WORD, start_line=number)
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    for path, start, end in (("a.txt", 3, 9), ("b.txt", 5, 7), ("c.txt", 10, 20)):
        arguments = json.dumps({"path": path, "start_line": start, "end_line": end})
        call = {"id": path, "type": "function", "function": {"name": "f", "arguments": arguments}}
        messages += [
            {"role": "user", "content": f"Read {path}, lines {start} to {end}."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": path, "content": "ok"},
            {"role": "assistant", "content": "Done."},
        ]
    fields = {"tools": [tool], "tool_choice": tool, "temperature": 0, "max_tokens": 60}
    (choice,) = stock.chat.completions.create(model="chat", messages=messages[:-3], **fields).choices
    assert choice.message.tool_calls[0].function.arguments == arguments
