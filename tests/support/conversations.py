"""One conversation with a text in each place that a caller can fill, for us and for transformers."""

import json

from substrate.core.generation import Conversation, GenerateRequest, Message
from substrate.core.tools import Tool, ToolCall

PLACES = "system user name answer reasoning argument key cut_call result description schema".split()  # noqa: SIM905


def conversation(filler="x", **texts):
    text = dict.fromkeys(PLACES, filler) | texts
    schema = {"type": "object", "properties": {text["key"]: {"type": "string", "description": text["schema"]}}}
    arguments = texts["cut_call"] if "cut_call" in texts else json.dumps({text["key"]: text["argument"]})
    messages = (
        Message("system", text["system"]),
        Message("user", "Hello", name=text["name"]),
        Message("assistant", f"So {text['answer']}"),
        Message("user", text["user"]),
        Message("assistant", "", calls=(ToolCall("1", "f", arguments),), reasoning=text["reasoning"]),
        Message("tool", text["result"], call_id="1"),
    )
    return Conversation(messages, (Tool("f", text["description"], json.dumps(schema)),))


def tokens_of(reader, prompt, context=2**17):
    return reader.read(GenerateRequest("m", (prompt,)), 2**20, context)[0]


def tokens_by_transformers(tokenizer, reader, chat):
    """After the reader's dialect has had its say, which is not the tokenizer's business."""

    def message(x):
        calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in x.calls]
        calls = [{"id": y.id, "type": "function", "function": call} for y, call in zip(x.calls, calls, strict=True)]
        more = {"name": x.name, "tool_calls": calls, "tool_call_id": x.call_id, "reasoning_content": x.reasoning}
        return {"role": x.role, "content": x.content} | {name: value for name, value in more.items() if value}

    chat = reader.template.dialect.adapt(chat)
    functions = (
        {"name": x.name, "description": x.description, "parameters": json.loads(x.parameters)} for x in chat.tools
    )
    return tokenizer.apply_chat_template(
        list(map(message, chat.messages)),
        tools=[{"type": "function", "function": each} for each in functions] or None,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
    )["input_ids"]
