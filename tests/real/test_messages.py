"""Anthropic's client holds a conversation with tools with a real model, which is never forced to call."""

import anthropic
import pytest

from tests.support.servers import KEY, serving

pytestmark = pytest.mark.full

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gives the current weather in a city.", "input_schema": CITY}


def test_the_stream_accumulator_completes_a_tool_conversation():
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with serving("chat=HuggingFaceTB/SmolLM2-1.7B-Instruct") as server:
        client = anthropic.Anthropic(base_url=server.url, api_key=KEY)

        def answer():
            fields = {"max_tokens": 200, "tools": [WEATHER], "extra_body": {"temperature": 0}}
            with client.messages.stream(model="chat", messages=messages, **fields) as stream:
                return stream.get_final_message()

        use = (first := answer()).content[-1]
        assert (first.stop_reason, use.name, use.input) == ("tool_use", "get_weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is 17 degrees and sunny in Paris."}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = answer()
    assert (second.stop_reason, "17" in second.content[0].text) == ("end_turn", True), second
    assert second.usage.cache_read_input_tokens > 0
