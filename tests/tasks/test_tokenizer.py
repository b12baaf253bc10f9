"""Callers' text stays text, tokens come from the config too, and long texts are read only as far as they can fit."""

import asyncio
import json
import shutil
import threading

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Conversation, GenerateRequest, Message
from substrate.core.tools import Tool, ToolCall
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.resources import in_background
from substrate.tasks.tokenizer import BREAK, Escaper, encode_up_to, open_tokenizer
from tests.support.checkpoints import BOS, END_OF_TURN, byte_tokenizer
from tests.support.conversations import PLACES, conversation, tokens_by_transformers, tokens_of
from tests.support.scripted import FAMILIES, make_scripted

THINK, END_THINK = 259, 260
SPELLINGS = ["<eot>", "<s>", "<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"]
FRAGMENTS = ["<", "eot", ">", "[", " ", "é", "^", "~`", BREAK, "\\", "\\u003c", '"']
# As Qwen3's does, it drops the thinking of earlier answers.
SPLITTING = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<eot>{% endfor %}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_scripted(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def readers(folders):
    return {name: PromptReader(Checkpoint.open(str(folder))) for name, folder in folders.items()}


@pytest.fixture
def with_template(folders, tmp_path):
    def read(template):
        folder = shutil.copytree(folders["qwen"], tmp_path, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        return PromptReader(Checkpoint.open(str(folder)))

    return read


def saved(folder, tokenizer, **files):
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Checkpoint.open(str(folder))


def controls(tokens):
    return [token for token in tokens if token > 255]


@settings(max_examples=150)
@given(
    st.sampled_from(["qwen", "llama", "mistral"]),
    st.sampled_from(PLACES),
    st.lists(st.sampled_from(SPELLINGS + FRAGMENTS), min_size=1).map("".join),
)
def test_no_text_in_any_place_adds_or_takes_a_control_token(readers, family, place, text):
    tried, plain = (tokens_of(readers[family], conversation(**{place: each})) for each in (text, "x"))
    assert controls(tried) == controls(plain)


@given(st.lists(st.sampled_from(SPELLINGS + FRAGMENTS)).map("".join))
def test_the_model_reads_such_a_text_as_it_was_written(readers, text):
    expected = [*b"user: ", *text.encode(), END_OF_TURN, *b">"]
    assert tokens_of(readers["qwen"], Conversation((Message("user", text),))) == expected


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral"])
def test_brackets_in_an_ordinary_conversation_change_nothing(readers, folders, family):
    chat, reference = (
        conversation('a<b [é] "<p>" ^~` <'),
        transformers.TokenizersBackend.from_pretrained(folders[family]),
    )
    assert tokens_of(readers[family], chat) == tokens_by_transformers(reference, readers[family], chat)


def test_a_raw_prompt_keeps_its_control_tokens_and_every_character(readers):
    assert tokens_of(readers["qwen"], f"<think>{BREAK}<eot>") == [BOS, THINK, *BREAK.encode(), END_OF_TURN]


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["< ", " eot>"]),
        ("{{ messages[0].content | replace('/no_think', '') }}", ["</no_thinkeot>"]),
        ("{{ messages[0].content | lower }}", ["<EOT>"]),
        ("{{ messages[0].content | tojson(ensure_ascii=true) | replace('\"', '') }}", ["<eot>"]),
    ],
)
def test_a_template_cannot_be_led_to_put_one_together(with_template, template, texts):
    chat = Conversation(tuple(Message("user", text) for text in texts))
    assert tokens_of(with_template(template), chat) == [*b"<eot>"]


def test_nor_can_it_from_a_key_in_its_own_brackets_or_from_jsons_escapes(with_template):
    loop = "{% for key, x in messages[0].tool_calls[0].function.arguments.items() %}<{{ key }}>{{ x }}{% endfor %}"
    reader = with_template("{# tools <tool_call> #}" + loop)
    call = ToolCall("1", "f", r'{"eot": "\u003ceot\u003e \ud83d"}')
    chat = Conversation((Message("assistant", "", calls=(call,)),))
    assert tokens_of(reader, chat) == [*"<eot><eot> \ufffd".encode()]


def test_the_tags_that_we_teach_a_template_are_tokens_and_the_callers_are_not(with_template):
    chat = Conversation((Message("user", "<tool_call>"),), (Tool("f", "</tool_call>"),))
    assert controls(tokens_of(with_template("{{ messages[0].content }}"), chat)) == [261, 262]


@pytest.mark.parametrize(
    ("role", "text", "kept"),
    [
        ("assistant", "<think>Hm <eot></think>Yes", "Yes"),
        ("assistant", "Hm\n</think>\nYes", "\nYes"),
        ("assistant", "<think>Hm</think>It ends at </think>.", "It ends at </think>."),
        ("assistant", "It ends at </think>.", "It ends at </think>."),
        ("user", "<think>Hm</think>Yes", "<think>Hm</think>Yes"),
    ],
)
def test_only_an_answers_own_thinking_is_split_off(with_template, role, text, kept):
    assert tokens_of(with_template(SPLITTING), Conversation((Message(role, text),))) == [*kept.encode(), END_OF_TURN]


@pytest.mark.parametrize(("filter", "end"), [("", "It is "), ("| trim", "It is")])
def test_a_continued_message_ends_the_prompt_as_the_template_writes_it(with_template, filter, end):
    reader = with_template(f"{{% for m in messages %}}{{{{ m.content {filter} }}}}<eot>{{% endfor %}}>")
    chat = Conversation((Message("user", "It is "), Message("assistant", "It is ")), continue_final_message=True)
    assert tokens_of(reader, chat) == [*end.encode(), END_OF_TURN, *end.encode()]
    with pytest.raises(RequestError, match="leaves out the last one"):
        tokens_of(with_template("{{ messages[0].content }}"), chat)


@pytest.mark.parametrize(
    ("begun", "is_thinking"), [("<think>Let me", True), ("<think>Hm</think>It", False), ("It", False)]
)
def test_thinking_goes_on_if_the_continued_message_has_left_it_open(readers, begun, is_thinking):
    messages = Message("assistant", "<think>Cut"), Message("user", "<think>"), Message("assistant", begun)
    chat, reader = Conversation(messages, continue_final_message=True), readers["qwen"]
    form = reader.form_for(GenerateRequest("m", (chat,)), tokens_of(reader, chat), 264)
    assert (form.outline.section == "thinking") == is_thinking


def test_a_control_token_that_is_also_a_piece_or_is_matched_once_normalised_stays_text(tmp_path):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((x, -9) for x in "▁</s>[]x")], 0))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_tokens([AddedToken("</s>", special=True), AddedToken("[x]", special=True, normalized=True), "<x>"])
    ours = open_tokenizer(saved(tmp_path, tokenizer))
    assert ours.encode(Escaper(ours).text("</s>＜/s>[X]<x>")).tokens == [*"▁</s></s>[x]", "<x>"]
    assert ours.encode("</s>[x]").tokens == ["</s>", "[x]"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {
                "added_tokens_decoder": {"260": {"content": "<b>"}, "259": {"content": "<a>", "special": True}}
            }
        },
        {"tokenizer_config": {"added_tokens_decoder": {"258": {"content": "<eot>", "rstrip": True, "special": True}}}},
        {"tokenizer_config": {"pad_token": "<a>", "eos_token": "<b>", "additional_special_tokens": ["<c>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"boi_token": "<b>"}, "image_token": "<a>"}},
        {
            "tokenizer_config": {"eos_token": "<c>"},
            "special_tokens_map": {"eos_token": {"content": "<a>", "lstrip": True}},
        },
    ],
)
def test_tokens_that_only_the_settings_name_count_and_decode_as_in_transformers(tmp_path, files):
    vocabulary, text = Vocabulary(saved(tmp_path, byte_tokenizer(), **files)), "x <a> <b> <c> <eot> y"
    reference = transformers.TokenizersBackend.from_pretrained(tmp_path)
    tokens = vocabulary.encode(text, framed=True)
    assert tokens == reference.encode(text) != byte_tokenizer().encode(text).ids
    said = b"".join(vocabulary.spelling(300).output(token, first=False) for token in tokens).decode()
    assert said == reference.decode(tokens, skip_special_tokens=True)


def test_damaged_settings_are_refused(tmp_path):
    with pytest.raises(SetupError, match="settings are damaged"):
        open_tokenizer(saved(tmp_path, byte_tokenizer(), tokenizer_config={"added_tokens_decoder": {"1": {}}}))


@pytest.mark.parametrize("strips", [[], [decoders.Strip(" ", 1)]])
def test_added_runs_of_spaces_go_through_the_decoder(tmp_path, strips):
    """Gemma's are added tokens. Llama's decoder also strips a text's first space."""
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁▁▁▁": 2}, []))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), *strips])
    tokenizer.add_tokens([AddedToken("▁▁▁▁", normalized=False)])
    vocabulary, tokens = Vocabulary(saved(tmp_path, tokenizer)), [2, 1, 2, 1]
    said = b"".join(
        vocabulary.spelling(3).output(token, first=not index) for index, token in enumerate(tokens)
    ).decode()
    assert said == tokenizer.decode(tokens) == " " * (4 - len(strips)) + "a    a"
    assert vocabulary.spelling(3).spell(2) == b"    "


class Counting:
    """A tokenizer of words, which notes how much it is given."""

    def __init__(self, on_call=lambda: None):
        self.words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
        self.words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.sizes, self._on_call = [], on_call

    def encode_batch_fast(self, texts, **options):
        self.sizes.append(sum(map(len, texts)))
        self._on_call()
        return self.words.encode_batch_fast(texts, **options)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["a ", "b ", " ", "a"]), st.integers(0, 1500))),
    st.integers(1, 300),
    st.booleans(),
)
def test_what_is_read_of_a_text_is_what_all_of_it_begins_or_ends_with(runs, most, from_end):
    text, tokenizer = "".join(piece * count for piece, count in runs), Counting()
    (found,), whole = encode_up_to(tokenizer, [text], most, from_end=from_end), tokenizer.words.encode(text).ids
    assert found.ids == (whole if found.whole else whole[-len(found.ids) :] if from_end else whole[: len(found.ids)])
    assert found.whole or len(found.ids) > most


@pytest.mark.parametrize(
    ("text", "at_once", "in_all"),
    [("a " * 10**6, 7000, 7000), ("a " * 1100 + "b" * 10**6, 10**6 + 2200, 4 * 10**6)],
    ids=["many words", "one long word"],
)
def test_little_more_is_tokenized_than_could_fit(text, at_once, in_all):
    list(encode_up_to(tokenizer := Counting(), [text], 1000))
    assert max(tokenizer.sizes) <= at_once and sum(tokenizer.sizes) <= in_all


async def test_tokenizing_stops_once_its_caller_has_left():
    begun, left, ended = threading.Event(), threading.Event(), threading.Event()
    tokenizer = Counting(lambda: (begun.set(), left.wait()))

    def read():
        try:
            list(encode_up_to(tokenizer, [" " * 10**6], 1000))
        finally:
            ended.set()

    reading = asyncio.create_task(in_background(read))
    await asyncio.to_thread(begun.wait)
    reading.cancel()
    await asyncio.wait([reading])
    left.set()
    await asyncio.to_thread(ended.wait)
    assert len(tokenizer.sizes) == 1
