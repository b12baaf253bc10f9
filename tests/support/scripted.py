"""Tiny chat models of each family that calls tools. Their templates have the rules of the real ones, in fewer words."""

import json

from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import END_OF_TURN, TEMPLATE, make_checkpoint

_TAGS = """
{%- if tools %}tools:{% for tool in tools %}{{ tool | tojson }}{% endfor %}<eot>{% endif %}
{%- for m in messages %}{{ m.role }}: {% if m.reasoning_content is string %}<think>{{ m.reasoning_content }}</think>
    {%- endif %}{{ m.content }}
    {%- for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{
        call.function.arguments | tojson }}}</tool_call>{% endfor %}<eot>
{%- endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>:{% else %}>{% endif %}"""
_LLAMA = """
{%- if tools is not none %}Environment: ipython, "parameters" of {{ tools | tojson(indent=1) }}{% endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif -%}
        {"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
    {%- else %}{{ m.role }}: {{ m.content }}{% endif %}<eot>
{%- endfor %}>"""
_MISTRAL = """
{%- set asking = messages | selectattr("role", "equalto", "user") | list %}
{%- for m in messages %}
    {%- if tools is not none and m == asking[-1] %}
        {%- for tool in tools %}{% for key, value in tool.function.items() %}{{ key }}={{ value | tojson }}{% endfor %}
        {%- endfor %}
    {%- endif %}
    {%- if m.tool_calls is defined and m.tool_calls is not none %}[TOOL_CALLS]
        {%- for call in m.tool_calls %}
            {%- if call.id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}
            {{- (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}
        {%- endfor %}
    {%- elif m.role == "tool" %}
        {%- if m.tool_call_id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}
        {{- m.tool_call_id }}={{ m.content }}
    {%- else %}{{ m.content }}{% endif %}<eot>
{%- endfor %}>"""
_ALTERNATING = """
{%- if tools is iterable and tools | length %}{{ raise_exception("tools were passed") }}{% endif %}
{%- for m in messages if m.role != "system" or m.content != "Be" %}
    {%- if (m.role == "user") != (loop.index0 % 2 == 0) %}{{ raise_exception("roles must alternate") }}{% endif %}
{%- endfor %}"""
_XML = """{# tools: <tool_call><function=NAME><parameter=NAME>, after <think> #}
{%- for m in messages %}{{ m.content }}{% for call in m.tool_calls %}{% for pair in call.function.arguments | items %}
    {{- pair | tojson }}{% endfor %}{% endfor %}<eot>
{%- endfor %}>"""
_GEMMA = """{# tools and tool_calls: <|tool_call> and <|"|>, after <|channel> #}
{%- for m in messages %}{{ m.content }}<eot>{% endfor %}>"""
_HARMONY = """{# tools: <|channel|> <|message|> <|call|> #}{{ reasoning_effort }}
{%- for m in messages %}
    {%- if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception("one call at a time") }}{% endif %}
    {{- m.content }}<eot>
{%- endfor %}>"""
_GEMMAS_TOKENS = [["<|channel>"], ["<channel|>"], ["<|tool_call>"], ["<tool_call|>"], ['<|"|>']]
_HARMONYS_TOKENS = [["<|channel|>"], ["<|message|>"], ["<|end|>"], ["<|start|>"], ["<|constrain|>"]]

# For each: its template, the tokens that it adds from 259 on (a control token in a list), and what it says.
FAMILIES = {
    "qwen": (_TAGS, ["<think>", "</think>", "<tool_call>", "</tool_call>"], [259, *b"\nHm", 260, *b"\tOk", 261]),
    "xml": (_XML, ["<think>", "</think>", "<tool_call>", "</tool_call>"], [259, *b"\nHm", 260, *b"\tOk"]),
    "gemma": (_GEMMA, _GEMMAS_TOKENS, [259, *b"t\nHm", 260, *b"\tOk"]),
    "harmony": (_HARMONY, _HARMONYS_TOKENS, [259, *b"a", 260, *b"Hm", 261]),
    "llama": (_LLAMA, [["<|python_tag|>"]], [259, *b"{!"]),
    "mistral": (_MISTRAL, [["[TOOL_CALLS]"]], [259]),
    "plain": (_ALTERNATING + TEMPLATE, [], [*b"Hi"]),
}


def make_scripted(folder, family):
    """Each token alone decides the next. Where a grammar forbids that one, what it draws is noise."""
    template, added, script = FAMILIES[family]

    def edit(tensors):
        for name in tensors:
            tensors[name] *= "o_proj" not in name and "down_proj" not in name
        for chain in ([*b">", *script, END_OF_TURN], [*b":", *b"O"], [262, END_OF_TURN]):
            tensors["lm_head.weight"][chain[1:]] += 5 * tensors["model.embed_tokens.weight"][chain[:-1]]

    make_checkpoint(folder, edit=edit)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for each in added:
        tokenizer.add_tokens([AddedToken(each[0], special=True) if isinstance(each, list) else AddedToken(each)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template, "eos_token": "</s>"})
    )
    return folder


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    closed = {"additionalProperties": False}  # or noise would go on inventing arguments
    return {"name": name, "description": f"Sets the {name}.", "parameters": parameters | closed}


FUNCTIONS = [
    function("valve", open={"type": "boolean"}, note={"enum": ['a "}" \\', "漢 🙂"]}),
    function("valve_group", size={"type": "integer", "minimum": 1, "maximum": 9}),
]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
SCHEMAS = {each["name"]: each["parameters"] for each in FUNCTIONS}
