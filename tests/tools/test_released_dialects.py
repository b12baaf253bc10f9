"""Qwen3.5, Gemma 4 and gpt-oss with their released templates: prompts against transformers', and answers read back.

The quick run has a token for each byte. The full one has llama.cpp's vocabularies, of which only Gemma 4's is whole.
That for Qwen3.5 has its splitting rules, but 151,936 tokens. Here it is padded to its released size, and gets the added
tokens of its tokenizer.json, with their ids and flags. gpt-oss's is a stand-in: the same 151,936, with Harmony's
special tokens.
"""

import functools
import json
import random
import shutil
from dataclasses import replace

import jsonschema
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from substrate.backends.contract import SampleRequest
from substrate.core.errors import SubstrateError
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message, Sampling, join_deltas
from substrate.core.requests import Image
from substrate.core.tools import Tool, ToolCall, ToolChoice
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.prompts import PromptReader, reader_from
from substrate.tasks.generate.template import OutOfFuelError
from tests.support.conversations import PLACES, conversation, tokens_of
from tests.support.released_configs import released_config
from tests.support.released_tokenizers import released_template, released_tokenizer
from tests.support.schemas import check_ending, record

# For each: its template, its vocabulary, its special tokens, and the tags that are not special.
FAMILIES = {
    "qwen": (
        "Qwen3.5-4B",
        "qwen35",
        "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> "
        "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>",
        "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|> "
        "<tool_response> </tool_response> <think> </think>",
    ),
    "gemma": (
        "google-gemma-4-31B-it",
        "gemma-4",
        "<eos> <bos> <|turn> <turn|> <|tool> <tool|> <|think|> <|image|>",
        '<|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <|channel> <channel|>',
    ),
    "harmony": (
        "openai-gpt-oss-120b",
        "qwen35",
        "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        "",
    ),
}
ENDS = {"qwen": "<|im_end|>", "gemma": "<eos>", "harmony": "<|return|>"}
QWEN_PIECES = 248_044
WORD = {"type": "string"}
SCHEMAS = {
    "write": record(
        ["mode", "force", "owner", "ratio"],
        path=WORD | {"description": "Where to."},
        text=WORD,
        lines=record(["last"], first={"type": "integer"}, last={"type": "integer"}),
        tags={"type": "array", "items": WORD},
        mode=WORD | {"enum": ["new", "add"]},
        force={"type": "boolean"},
        owner={"type": ["string", "null"]},
        ratio={"type": "number"},
    ),
    "ping": record(host=WORD, count={"anyOf": [{"type": "integer"}, {"type": "null"}]}),
}
TOOLS = tuple(Tool(name, f"Does a {name}.", json.dumps(schema)) for name, schema in SCHEMAS.items())
TEXT = 'if a < b:\n    print("é 漢 🙂 \\n", {1: [2]})  # </parameter> <|\n'
WRITTEN = {"force": True, "lines": {"first": 1, "last": 20}, "owner": None, "path": "7", "ratio": -0.5}
CALLS = [("write", WRITTEN | {"tags": ["a,b", "", "true"], "text": TEXT}), ("ping", {"count": 3, "host": "null"})]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Save it, and ping."}]
THOUGHT = "First write, then ping → é."


def with_pieces_alone(tokenizer, count):
    """Without its added tokens, and padded to `count` with pieces that no text gives."""
    described = json.loads(tokenizer.to_str())
    added = {token["content"] for token in described["added_tokens"]}
    pieces = {number: piece for piece, number in described["model"]["vocab"].items() if piece not in added}
    described["model"]["vocab"] = {pieces.get(number, f"[unused{number}]"): number for number in range(count)}
    return Tokenizer.from_str(json.dumps(described | {"added_tokens": []}))


class Family:
    def __init__(self, name, folder, is_real):
        template, vocabulary, special, tags = FAMILIES[name]
        if is_real:
            shutil.copytree(released_tokenizer(vocabulary), folder, dirs_exist_ok=True)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer = with_pieces_alone(tokenizer, QWEN_PIECES) if name == "qwen" else tokenizer
        else:
            tokenizer = Tokenizer(
                models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
            )
            tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_special_tokens(special.split())
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags.split()])
        tokenizer.save(str(folder / "tokenizer.json"))
        named = {"eos_token": ENDS[name]}
        named |= {"bos_token": "<bos>"} if "<bos>" in special else {}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        (folder / "chat_template.jinja").write_text(released_template(template))
        self.folder, self.name, self.controls = folder, name, [*special.split(), *tags.split()]
        self.reader = PromptReader(Checkpoint.open(str(folder)))
        self.reference = transformers.TokenizersBackend.from_pretrained(folder)
        self.width = tokenizer.get_vocab_size()
        self.spelling = self.reader.vocabulary.spelling(self.width)
        self.spellings = {self.spelling.spell(token): token for token in range(self.width)}
        self._lexicon = None

    def by_transformers(self, messages, **options):
        tools = [{"name": x.name, "description": x.description, "parameters": SCHEMAS[x.name]} for x in TOOLS]
        tools = [{"type": "function", "function": each} for each in tools]
        return self.reference.apply_chat_template(messages, tools=tools, enable_thinking=True, **options)

    def turn(self, calls, thought=THOUGHT):
        """An assistant's message and the results of its calls, as this family's template takes them."""
        made = [{"id": x, "type": "function", "function": {"name": x, "arguments": y}} for x, y in calls]
        thinking = {"thinking" if self.name == "harmony" else "reasoning_content": thought} if thought else {}
        results = [{"role": "tool", "tool_call_id": name, "content": f'{{"{name}": "done"}}'} for name, _ in calls]
        return [{"role": "assistant", "content": "", "tool_calls": made} | thinking, *results]

    def answer_with(self, calls):
        """What the model would write, according to its template."""
        prompt = self.by_transformers(OPENING, tokenize=False, add_generation_prompt=True)
        whole = self.by_transformers([*OPENING, self.turn(calls)[0]], tokenize=False)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt)

    def read(self, text, seed=0, tools=TOOLS, choice=None, schema=None, **options):
        """The thinking, text and calls that come of a text, cut into any tokens that the server would let it have.

        The seed also chooses where the stream is resumed.
        """
        chat = Conversation(tuple(Message(**x) for x in OPENING), tools, **{"thinking": True} | options)
        choice = choice or ToolChoice(tuple(tool.name for tool in tools))
        request = GenerateRequest("m", (chat,), tool_choice=choice, schema=schema)
        form = self.reader.form_for(request, tokens_of(self.reader, chat), self.width)
        if form.answer or form.calls:
            self._lexicon = self._lexicon or form.lexicon(self.spelling)
        new_reply = form.replies(lambda _: self._lexicon)
        reply, tokens, resumed_at = new_reply(), [], seed % 40
        left, all_parts, chance = text.encode(), [], random.Random(seed)
        while not reply.is_whole:
            if len(tokens) == resumed_at:  # as on another node, which has only the tokens
                reply = new_reply()
                for token in tokens:
                    reply.add(token, self.spelling.output(token, first=False))
            reply.prepare(on_the_loop=False)
            token = chance.choice(self._allowed(left, reply.shape(SampleRequest(0, Sampling()))))
            if token in form.ends:
                all_parts.append(reply.add(None, b""))
                break
            all_parts.append(reply.add(token, self.spelling.output(token, first=False)))
            tokens.append(token)
            left = left.removeprefix(self.spelling.spell(token))
        check_ending(form, reply, all_parts)
        (whole,) = join_deltas(Delta(0, "", reasoning=x.reasoning, calls=x.calls) for x in all_parts)
        said = (b"".join(each.text for each in all_parts) + reply.rest()).decode()
        return whole.reasoning, said, [(call.name, json.loads(call.arguments)) for call in whole.calls]

    def _allowed(self, text, request):
        controls = [each.encode() for each in self.controls]
        free = min((at for each in controls if (at := text.find(each)) >= 0), default=len(text))
        starts = [text[:size] for size in range(1, min(free, 20) + 1)] or filter(text.startswith, controls)
        tokens = [self.spellings[start] for start in starts if start in self.spellings]
        tokens = [token for token in tokens if not any(token in banned for banned in request.banned)]
        if tokens := [x for x in tokens if request.allowed is None or request.allowed[x // 32] >> x % 32 & 1]:
            return tokens
        raise Forbidden(text.decode(errors="replace"))


class Forbidden(Exception):
    """With the text from the first token that may not be sampled."""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda name, is_real=False: Family(name, tmp_path_factory.mktemp(name), is_real))


@pytest.fixture(params=[*FAMILIES, *(pytest.param(f"{x} real", marks=pytest.mark.full) for x in FAMILIES)])
def family(made, request):
    return made(request.param.removesuffix(" real"), request.param.endswith("real"))


@pytest.mark.parametrize("more", [[], [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Why?"}]])
def test_thinking_two_calls_and_their_results_have_the_ids_that_transformers_gives(family, more):
    calls = tuple(ToolCall(name, name, json.dumps(arguments)) for name, arguments in CALLS)
    results = [Message("tool", f'{{"{name}": "done"}}', call_id=name) for name, _ in CALLS]
    first, last = ([Message(**each) for each in messages] for messages in (OPENING, more))
    calling = Message("assistant", "", calls=calls, reasoning=THOUGHT)
    chat = Conversation((*first, calling, *results, *last), TOOLS, thinking=True, effort="high")
    turn = [*family.turn(CALLS[:1]), *family.turn(CALLS[1:], None)] if family.name == "harmony" else family.turn(CALLS)
    expected = family.by_transformers([*OPENING, *turn, *more], add_generation_prompt=True, reasoning_effort="high")
    tokens = tokens_of(family.reader, chat)
    assert family.reference.decode(tokens) == family.reference.decode(expected["input_ids"])
    assert tokens == expected["input_ids"]


@pytest.mark.parametrize("kind", ["auto", "required", "strict"])
def test_an_answer_is_read_back_whole_however_it_is_cut(family, kind):
    tools = tuple(replace(tool, strict=kind == "strict") for tool in TOOLS)
    choice = ToolChoice(tuple(SCHEMAS), required=kind == "required")
    schemas = {"write": ["path", "text", "lines", "tags"], "ping": ["host", "count"]}
    ordered = [(name, {key: x[key] for key in schemas[name]} | x) for name, x in CALLS]
    for calls in [ordered[:1], ordered[1:]] if family.name == "harmony" else [ordered]:
        for seed in (0, 13, 39):
            assert family.read(family.answer_with(calls), seed, tools, choice) == (THOUGHT, "", calls)


SCALARS = st.none() | st.booleans() | st.integers(-99, 99) | st.just(0.25) | st.text('a1 \n"\\{}[],:<|>é/', max_size=6)
VALUES = st.recursive(SCALARS, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(["k", "é y"]), x))
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


@settings(max_examples=60)
@given(st.sampled_from(list(FAMILIES)), st.dictionaries(st.sampled_from("abc"), VALUES), st.integers())
def test_any_arguments_come_back_with_their_types(made, name, arguments, seed):
    schema = record(**{key: {"type": TYPES.get(type(value), "object")} for key, value in arguments.items()})
    family, calls = made(name), [("ping", arguments)]
    _, _, read = family.read(family.answer_with(calls), seed, (Tool("ping", None, json.dumps(schema)),))
    assert json.dumps(read, sort_keys=True) == json.dumps(calls, sort_keys=True)


@pytest.mark.parametrize("name", ["qwen", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["", "a\nb", 3, None]}, ["", "a\nb", 3, None], ["a", 4, True]),
        (WORD | {"minLength": 2, "maxLength": 3}, ["é漢", "12\n"], ["é", "abcd"]),
        (WORD | {"pattern": "^a/[0-9]+$|z"}, ["a/12", "-z-"], ["a/", "ba/1", "a/1b"]),
        (WORD | {"format": "date"}, ["2026-02-28"], ["2026-13-01", "soon"]),
        ({"type": "integer", "maximum": 5}, [5], [6, "five", 1.5]),
        ({"type": ["string", "integer"]}, [12, "12 a", "1.5", "true", "[", "NaN"], []),
        ({"const": True}, [True], [False, None]),
        ({}, [{"a": [1, {"b": "c"}]}, "Now", 2, None], []),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"], []], [["a", "a"]]),
    ],
)
def test_an_argument_without_jsons_quotes_is_held_to_its_schema(made, name, schema, good, bad):
    family, tools = made(name), (Tool("ping", None, json.dumps(record(x=schema))),)
    for value in good:
        assert family.read(family.answer_with([("ping", {"x": value})]), 0, tools)[2] == [("ping", {"x": value})]
    for arguments in [{}, *({"x": value} for value in bad)]:
        with pytest.raises(Forbidden):
            family.read(family.answer_with([("ping", arguments)]), 0, tools)


def test_a_strict_call_that_only_spells_a_wrong_value_is_an_error(made):
    family, schema = made("qwen"), record(x={"anyOf": [WORD, {"type": "integer", "minimum": 9}]})
    tools = (Tool("ping", None, json.dumps(schema), strict=True),)
    jsonschema.validate(family.read(family.answer_with([("ping", {"x": 10})]), 0, tools)[2][0][1], schema)
    with pytest.raises(SubstrateError, match="fails `anyOf`"):
        family.read(family.answer_with([("ping", {"x": 1})]), 0, tools)


ANALYSIS, NEXT = "<|channel|>analysis<|message|>Hm<|end|>", "<|start|>assistant"
ANSWERS = {
    "qwen": "Hm\n</think>\n\n%s<|im_end|>",
    "gemma": "<|channel>thought\nHm\n<channel|>%s<turn|>",
    "harmony": f"{ANALYSIS}{NEXT}<|channel|>final<|message|>%s<|return|>",
}


def test_a_text_or_json_follows_the_thinking(family):
    answer, schema = ANSWERS[family.name], json.dumps(record(a={"type": "integer"}))
    for tools in ((), TOOLS):
        assert family.read(answer % "It is <b>.", tools=tools) == ("Hm", "It is <b>.", [])
        assert family.read(answer % '{"a": 1}', tools=tools, schema=schema) == ("Hm", '{"a": 1}', [])
        with pytest.raises(Forbidden, match=r"^It is"):
            family.read(answer % "It is", tools=tools, schema=schema)
    with pytest.raises(Forbidden):
        family.read(answer % "It is", choice=ToolChoice(("ping",), required=True))


def test_past_its_budget_a_model_can_only_close_its_thinking(made):
    for name, budget in (("qwen", 3), ("gemma", 4), ("harmony", 2)):
        assert made(name).read(ANSWERS[name] % "Yes", thinking_budget=budget) == ("Hm", "Yes", [])
        for seed in range(15):
            with pytest.raises(Forbidden, match=r"^(\n</think>|\n<channel|m<\|end)"):
                made(name).read(ANSWERS[name] % "Yes", seed, thinking_budget=budget - 1)


def test_harmony_has_a_preamble_and_another_order_of_its_header_and_can_be_kept_from_thinking(made):
    family, call = made("harmony"), "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>%s<|call|>"
    text = f"{ANALYSIS}{NEXT}<|channel|>commentary<|message|>Wait.<|end|>{NEXT}"
    assert family.read(text + call % json.dumps(CALLS[1][1])) == ("Hm", "Wait.", CALLS[1:])
    assert family.read(text + "<|channel|>final<|message|>No.<|end|>") == ("Hm", "Wait.\n\nNo.", [])
    with pytest.raises(Forbidden, match=r"^analysis"):
        family.read(ANSWERS["harmony"], thinking=False)


@pytest.mark.parametrize(("effort", "shown"), [(None, "medium"), ("low", "low"), ("none", "low"), ("max", "high")])
def test_gpt_oss_is_told_an_effort_that_it_knows(made, effort, shown):
    chat = Conversation((Message("user", "Hi"), Message("system", "Be late.")), (Tool("f"),), effort=effort)
    prompt = made("harmony").reader.template.render(chat)
    assert f"Reasoning: {shown}\n" in prompt and "Be late." in prompt


def test_gpt_oss_is_shown_defaults_that_its_template_would_fail_on(made):
    schema = record(a={"enum": [1, 2], "default": 2}, b={"oneOf": [WORD, {"type": "null"}], "default": None})
    chat = Conversation((Message("user", "Hi"),), (Tool("f", None, json.dumps(schema)),))
    prompt = made("harmony").reader.template.render(chat)
    assert "default: 2" in prompt and "default: null" in prompt


@pytest.mark.full
def test_qwens_added_tokens_have_their_released_ids(made):
    config, token_for = released_config("Qwen/Qwen3.5-27B"), made("qwen", True).reader.vocabulary.token_for
    assert token_for("<|endoftext|>") == config["text_config"]["eos_token_id"]
    assert token_for("<|image_pad|>") == config["image_token_id"]
    assert [token_for(x) for x in ("<|im_end|>", "<tool_call>", "</think>")] == [248_046, 248_058, 248_069]


def test_without_a_generation_config_the_text_models_end_token_counts(made, tmp_path):
    folder, token_for = shutil.copytree(made("qwen").folder, tmp_path / "m"), made("qwen").reader.vocabulary.token_for
    (folder / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": token_for("<|endoftext|>")}}))
    assert PromptReader(Checkpoint.open(str(folder))).ends == {token_for("<|endoftext|>"), token_for("<|im_end|>")}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": token_for("<|im_end|>")}))
    assert PromptReader(Checkpoint.open(str(folder))).ends == {token_for("<|im_end|>")}


def qwen_with(made, template):
    reader = made("qwen").reader
    return reader.with_template({"default": template}, reader.vocabulary, "test").template


def test_later_system_messages_join_the_first_only_where_qwens_template_would_refuse_them(made):
    chat = Conversation((Message("system", "Be brief."), Message("user", "Hi"), Message("system", "Be late.")))
    joined, in_place = (qwen_with(made, released_template(x)).render(chat) for x in ("Qwen3.5-4B", "Qwen3-Coder"))
    assert joined.index("Be brief.") < joined.index("Be late.") < joined.index("Hi")
    assert in_place.index("Be brief.") < in_place.index("Hi") < in_place.index("Be late.")


@pytest.mark.parametrize(
    ("effort", "shown"), [("minimal", "low"), ("medium",) * 2, ("high", "xhigh"), ("max", "xhigh")]
)
def test_qwen3_8_is_told_an_effort_that_it_knows(made, effort, shown):
    """llama.cpp does not have its template, so this is Qwen3.5's behind a check of the same three efforts."""
    check = """{% if reasoning_effort not in ("xhigh", "medium", "low") %}
        {{ raise_exception("Unexpected reasoning effort") }}{% endif %}({{ reasoning_effort }})"""
    chat = Conversation((Message("user", "Hi"),), effort=effort)
    assert qwen_with(made, check + released_template("Qwen3.5-4B")).render(chat).startswith(f"({shown})")


def test_control_tokens_that_a_caller_spells_are_text(family):
    ids = set(family.reference.convert_tokens_to_ids(family.controls))
    for place in PLACES:
        texts = "a-z", f"a{''.join(family.controls)}z"
        plain, tried = (tokens_of(family.reader, conversation(**{place: text})) for text in texts)
        assert [token for token in tried if token in ids] == [token for token in plain if token in ids], place


@pytest.mark.parametrize(("name", "shown"), [("qwen", "<|image_pad|><|vision_end|>What?"), ("gemma", "<|image|>What?")])
def test_only_a_message_with_an_image_goes_to_the_template_in_parts(made, name, shown):
    messages = Message("system", "Be brief."), Message("user", (Image(b""), "What?"))
    prompt = made(name).reader.template.render(Conversation(messages))
    assert shown in prompt and "system\nBe brief.<" in prompt


@pytest.mark.parametrize("place", ["list", "folder"])
def test_the_tool_use_template_is_for_conversations_with_tools(made, tmp_path, place):
    default = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tool_use = released_template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    reference = transformers.TokenizersBackend(tokenizer_object=made("qwen").reference.backend_tokenizer)
    reference.chat_template = {"default": default, "tool_use": tool_use}
    reference.save_pretrained(tmp_path, save_jinja_files=place == "folder")
    reader, messages = PromptReader(Checkpoint.open(str(tmp_path))), tuple(Message(**x) for x in OPENING)
    tools = [{"type": "function", "function": {"name": "ping", "description": "Does a ping."}}]
    tools[0]["function"]["parameters"] = schema = record(host=WORD | {"description": "Whom."})
    for ours, theirs in (((), None), ((Tool("ping", "Does a ping.", json.dumps(schema)),), tools)):
        expected = reference.apply_chat_template(OPENING, tools=theirs, add_generation_prompt=True, tokenize=False)
        assert ("<tools>" in expected) == bool(ours)
        for each in (reader, reader_from(reader.for_workers)):
            assert each.template.render(Conversation(messages, ours)) == expected


@pytest.mark.parametrize("name", ["gemma", "harmony"])
@pytest.mark.parametrize("rounds", [999, pytest.param(4999, marks=pytest.mark.full)])
def test_a_worker_renders_an_agents_long_conversation(made, name, rounds):
    messages = [Message("user", "Ping until it answers.")]
    for id in map(str, range(rounds)):
        messages.append(Message("assistant", "", calls=(ToolCall(id, "ping", '{"host": "a"}'),)))
        messages.append(Message("tool", "silence", call_id=id))
    reader, chat = made(name).reader, Conversation(tuple(messages), TOOLS)
    with pytest.raises(OutOfFuelError):
        reader.template.render(chat)
    assert reader_from(reader.for_workers).template.render(chat).count("silence") == rounds
