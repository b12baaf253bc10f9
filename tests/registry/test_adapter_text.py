"""An adapter's own chat template and tokenizer."""

import json
import shutil

from tests.support.adapters import load_adapter, make_adapter
from tests.support.admin import ok, put
from tests.support.checkpoints import RECITAL, byte_tokenizer
from tests.support.servers import serving_here


async def said(http, model):
    body = {"model": model, "messages": [{"role": "user", "content": "<eot>"}], "temperature": 0, "max_tokens": 30}
    reply = ok(await http.post("/v1/chat/completions", json=body))
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]


async def test_its_template_and_its_end_are_used_and_outlast_a_swap_of_its_base(reciter, tmp_path):
    folder = make_adapter(tmp_path / "adapter", reciter, strength=0)
    load_adapter(folder, reciter)  # so that the server needs no child process to build it
    async with serving_here(base=reciter) as inside:
        http = inside.http
        plain = ok(await put(http, "a", folder, base="base"))["version"]
        assert await said(http, "a") == await said(http, "base") == (14, RECITAL)

        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}H")
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eot>", "pad_token": "<pad>"}))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ord(",")}))
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        assert ok(await put(http, "a", folder, base="base"))["version"] != plain
        shutil.rmtree(folder)
        ok(await put(http, "base", reciter))
        assert (await said(http, "a"), await said(http, "base")) == ((7, "i 🙂漢"), (14, RECITAL))


async def test_one_that_would_read_text_otherwise_than_its_base_can_is_refused(reciter, bert, tmp_path):
    (larger := byte_tokenizer()).add_special_tokens(["<new>"])
    cases = [
        ("chat", "tokenizer.json", larger.to_str(), "has the token '<new>'"),
        ("chat", "tokenizer_config.json", '{"eos_token": "<new>"}', "has the token '<new>'"),
        ("chat", "chat_template.jinja", "{% for %}", "chat template is damaged"),
        ("embed", "tokenizer.json", byte_tokenizer().to_str().replace('"a":97', '"aa":97'), "another vocabulary"),
        ("embed", "modules.json", "[]", "its pooling"),
    ]
    async with serving_here(**(bases := {"chat": reciter, "embed": bert})) as inside:
        for number, (base, file, content, words) in enumerate(cases):
            load_adapter(folder := make_adapter(tmp_path / str(number), bases[base]), bases[base])
            (folder / file).write_text(content)
            response = await put(inside.http, "a", folder, base=base)
            assert (response.status_code, words in response.text) == (400, True), response.text
