"""Released tokenizers and chat templates, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from substrate.core.generation import Conversation, Message
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.detokenizer import Detokenizer
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.tokenizer import Escaper, encode_up_to, open_tokenizer
from tests.real.conftest import MODELS
from tests.support.conversations import PLACES, conversation, tokens_by_transformers, tokens_of
from tests.support.released_tokenizers import released_template, released_tokenizer, sample_texts

PROSE = (Path(__file__).parents[1] / "data/prose.txt").read_text()
CODE = 'if a<b and c[0] > 1:\n        print("<table><td>é 漢 🙂</td></table>", x^~`y)\n\n\n\t<'
# By llama.cpp's names: a tokenizer, a template, and some of its control tokens.
RELEASED = [
    ("qwen35", "Qwen-Qwen3-0.6B", "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_response>"),
    ("qwen35", "Qwen3.5-4B", "<|im_end|> <think> </think> </tool_call> <tool_response> <|image_pad|>"),
    ("gemma-4", "google-gemma-4-31B-it", '<turn|> <|turn> <bos> <|"|> <|channel> <channel|> <|tool_call>'),
    ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|> <|start_header_id|> <|python_tag|>"),
    ("phi-3", "microsoft-Phi-3.5-mini-instruct", "<|end|> <|system|> <s> </s>"),
    ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407", "<s> </s>"),
]


@pytest.fixture(scope="module", params=[None, *(pytest.param(x, marks=pytest.mark.full, id=x[1]) for x in RELEASED)])
def model(request, tmp_path_factory):
    """Our reader, transformers' tokenizer, the spellings of some control tokens, and texts to try."""
    if request.param:
        name, template, controls = request.param
        folder, texts = (
            shutil.copytree(released_tokenizer(name), tmp_path_factory.mktemp(name) / "m"),
            sample_texts(name),
        )
        (folder / "chat_template.jinja").write_text(released_template(template))
    else:
        folder, controls, texts = Checkpoint.open(MODELS["chat"]).folder, "<|im_end|> <|im_start|> <reponame>", []
    reference = transformers.TokenizersBackend.from_pretrained(folder)
    return PromptReader(Checkpoint.open(str(folder))), reference, controls.split(), [PROSE[:600], CODE, *texts]


def test_ordinary_conversations_have_the_tokens_that_transformers_gives(model):
    reader, reference, _, texts = model
    for text in filter(None, texts):
        chat = conversation(text)
        assert tokens_of(reader, chat) == tokens_by_transformers(reference, reader, chat)
        assert tokens_of(reader, text) == reference(text)["input_ids"]


@pytest.mark.parametrize("begun", ['{"capital": "', "It is ", "<think>\nHm.\n</think>\n\nIt", ""])
def test_so_do_continued_messages_and_thinking_that_was_left_in_an_answer(model, begun):
    reader, reference, _, _ = model
    messages = Message("user", "Where?"), Message("assistant", begun)
    for chat in (
        Conversation(messages, add_generation_prompt=False, continue_final_message=True),
        Conversation(messages, add_generation_prompt=False),
        Conversation((*messages, Message("user", "Why?"))),
    ):
        assert tokens_of(reader, chat) == tokens_by_transformers(reference, reader, chat)


@pytest.mark.parametrize("place", [place for place in PLACES if place != "cut_call"])
def test_control_tokens_that_a_caller_spells_are_text(model, place):
    reader, reference, controls, _ = model
    ids, spelled = set(reference.convert_tokens_to_ids(controls)), f"a{''.join(controls)}z"
    plain, tried = (tokens_of(reader, conversation(**{place: text})) for text in ("a-z", spelled))
    assert [token for token in tried if token in ids] == [token for token in plain if token in ids]
    assert reference.decode(tried).replace('\\"', '"') == reference.decode(plain).replace("a-z", spelled).replace(
        '\\"', '"'
    )


def test_a_stream_spells_what_transformers_decodes(model):
    reader, reference, _, texts = model
    added = [token for token, x in reference.added_tokens_decoder.items() if not x.special][:300]
    word = reference.encode("a", add_special_tokens=False)
    spelling = reader.vocabulary.spelling(max(len(reference), *reference.added_tokens_decoder) + 1)
    for tokens in [*(reference.encode(x, add_special_tokens=False) for x in texts), *([x, *word, x] for x in added)]:
        transcript = Detokenizer(())
        pieces = (spelling.output(token, first=not index) for index, token in enumerate(tokens))
        said = "".join(transcript.add(piece, None, last=False)[0] for piece in pieces)
        assert said == reference.decode(tokens, skip_special_tokens=True)


def test_turn_markers_that_only_the_config_lists_are_tokens(tmp_path):
    whole = Checkpoint.open(MODELS["chat"])
    shutil.copy(whole.folder / "tokenizer_config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole.read_json("tokenizer.json") | {"added_tokens": []}))
    chat = Conversation((Message("user", "What is the capital of France?"),))
    ours, expected = (tokens_of(PromptReader(each), chat) for each in (Checkpoint.open(str(tmp_path)), whole))
    assert (ours, len(ours)) == (expected, 37)


@pytest.mark.parametrize(
    "name", [MODELS["embed"], MODELS["chat"], pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.full)]
)
def test_a_text_alone_is_never_a_control_token_and_its_ends_are_read_as_in_the_whole(name):
    hf_hub_download(name, "tokenizer.json")
    tokenizer = open_tokenizer(checkpoint := Checkpoint.open(name))
    reference, escaped = transformers.TokenizersBackend.from_pretrained(checkpoint.folder), Escaper(tokenizer).text
    controls = set(reference.all_special_tokens) - {reference.unk_token}
    full_width = {x: x + 0xFEE0 for x in range(0x21, 0x7F)}  # which XLM-RoBERTa's normaliser narrows
    for text in [spelled for x in controls for spelled in (x, f"a {x}b", x.lower(), x.translate(full_width))]:
        (tokens,) = encode_up_to(tokenizer, [escaped(text)], 99)
        assert not controls & set(reference.convert_ids_to_tokens(tokens.ids)), text
    for text in (PROSE * 3, CODE * 90, " " * 9000 + PROSE + " " * 9000, "x" * 9000 + " " + PROSE):
        expected = reference.encode(text, add_special_tokens=False)
        (first,), (last,) = (encode_up_to(tokenizer, [escaped(text)], 254, from_end=x) for x in (False, True))
        assert (first.ids[:254], last.ids[-254:]) == (expected[:254], expected[-254:])
