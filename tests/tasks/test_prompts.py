import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Conversation, GenerateRequest, Message
from substrate.core.tools import ToolCall
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.prompts import PromptReader
from tests.support.checkpoints import BOS, END_OF_TURN

CHAT = Conversation((Message("system", " Be <brief> & é "), Message("user", "{{ 1 + 1 }}"), Message("assistant", "2")))
PYTHONIC_TEMPLATE = """{{- bos_token }}
{% set ns = namespace(count=0) %}
{% for message in messages[::-1] %}
    {% if message['role'].startswith('tool') %}{% continue %}{% endif %}
    {% set ns.count = ns.count + 1 %}
    {% generation %}{{ message.content.strip() }} {{ message | tojson }}{% endgeneration %}
{% endfor %}
{{ ns.count }}{{ strftime_now('%%') }}{% if tools is not none %}tools{% endif %}{{ eos_token }}
"""


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def read(folder, prompt):
    return PromptReader(Checkpoint.open(str(folder))).read(GenerateRequest("m", (prompt,)), 264, 2048)[0]


def test_there_is_one_bos_whoever_writes_it(tiny):
    assert read(tiny, Conversation((Message("user", "a"),))) == [BOS, *b"user: a", END_OF_TURN, *b">"]
    assert read(tiny, "a") == read(tiny, "<s>a") == [BOS, *b"a"]


def test_a_tokenizers_own_truncation_is_ignored(tiny):
    assert len(read(tiny, "a" * 500)) == 501


def test_templates_render_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(PYTHONIC_TEMPLATE)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=PYTHONIC_TEMPLATE,
    )
    messages = [{"role": message.role, "content": message.content} for message in CHAT.messages]
    assert read(folder, CHAT) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes too long"),
        ("{{ raise_exception.__globals__['time'].time() }}", "refuses"),
        ("{{ strftime_now(1) }}", "refuses"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_cannot_render_fails_the_request(folder, template, message):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(RequestError, match=message):
        read(folder, CHAT)


def test_a_damaged_template_is_refused_at_load(folder):
    (folder / "chat_template.jinja").write_text("{% for %}")
    with pytest.raises(SetupError, match="chat template is damaged"):
        read(folder, "a")


def test_sentencepiece_tokens_are_spelled_with_their_spaces_and_bytes(folder):
    names = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    vocabulary = PromptReader(Checkpoint.open(str(folder))).vocabulary
    tokens = vocabulary.encode("aa é a", framed=True)
    spelling = vocabulary.spelling(264)
    assert b"".join(spelling.output(token, first=i == 0) for i, token in enumerate(tokens)).decode() == "aa é a"
    assert spelling.output(2, first=False) == b" a"
    assert spelling.output(200, first=False) == b""


@pytest.mark.parametrize("call", [ToolCall("<" * 1000, "f", ""), ToolCall("1", "<" * 1000, "")])
def test_a_history_of_calls_that_is_far_too_long_is_refused_before_it_is_rendered(tiny, call):
    request = GenerateRequest("m", (Conversation((Message("assistant", "", calls=(call,) * 1000),)),))
    with pytest.raises(RequestError, match="at least"):
        PromptReader(Checkpoint.open(str(tiny))).read(request, 264, 2048, render=pytest.fail)
