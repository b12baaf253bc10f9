"""LangChain and LiteLLM, speaking Anthropic's protocol. It runs in the frameworks' environment."""

import functools
import json
import operator
import os

import litellm
from langchain_anthropic import ChatAnthropic

URL, KEY = os.environ["SERVER_URL"], os.environ["OPENAI_API_KEY"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Berlin", "Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "In a city.", "parameters": CITY}}
ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]

model = ChatAnthropic(model="chat", base_url=URL, api_key=KEY, temperature=0)
assert "Paris" in (answer := model.invoke("What is the capital of France?")).content, answer
called = functools.reduce(operator.add, model.bind_tools([WEATHER], tool_choice="weather").stream(ASKED))
assert [call["args"] for call in called.tool_calls] == [{"city": "Paris"}], called
assert model.get_num_tokens_from_messages([answer]) > 5

forced = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
chunks = litellm.completion("anthropic/chat", ASKED, api_base=URL, api_key=KEY, temperature=0, stream=True, **forced)
(call,) = litellm.stream_chunk_builder(list(chunks)).choices[0].message.tool_calls
assert json.loads(call.function.arguments) == {"city": "Paris"}, call
