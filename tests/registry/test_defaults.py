"""The request wins, then the model's `defaults`, then its checkpoint's."""

import json
import shutil

import pytest

from substrate import Client
from substrate.core.errors import RequestError, SetupError
from substrate.server.config import read_config
from tests.support.admin import ok, put, refusal, rows
from tests.support.rpc import connected
from tests.support.servers import KEY, run_command, serving

HELLO = [{"role": "user", "content": "Hello"}]
LONG = "word " * 2000


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny, bert):
    folder = tmp_path_factory.mktemp("defaults")
    chosen = {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": None, "min_p": 7}
    (shutil.copytree(tiny, folder / "chosen") / "generation_config.json").write_text(json.dumps(chosen))
    (folder / "site.toml").write_text(f"""
        [models.chat]
        source = "./chosen"
        defaults = {{temperature = 2, max-tokens = 9}}
        [models.embed]
        source = "{bert}"
        [models.embed.defaults]
        truncate = true""")
    with serving("--config", folder / "site.toml") as server:
        yield server


def answer(http, **fields):
    reply = ok(http.post("/v1/chat/completions", json={"model": "chat", "messages": HELLO} | fields))
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def test_each_field_comes_from_the_first_that_has_it(site):
    with site.http() as http:
        assert ok(http.get("/v1/models/chat"))["defaults"] == {"temperature": 2, "top_k": 1, "max_tokens": 9}
        greedy = answer(http, temperature=0, top_k=0, max_tokens=9)
        assert answer(http, seed=1) == answer(http, top_k=None) == greedy
        assert answer(http, seed=1, top_k=0) == answer(http, seed=1, top_k=0, temperature=2) != greedy
        assert (greedy[1], answer(http, max_completion_tokens=3)[1]) == (9, 3)
    assert "min_p in generation_config.json is passed over" in site.log.read_text()


def test_every_protocol_takes_them(site):
    with site.http() as http, connected(site) as channel, Client(api_key=KEY, base_url=site.url) as client:
        text, _ = answer(http)
        response = ok(http.post("/v1/responses", json={"model": "chat", "input": "Hello"}))
        assert (response["output"][0]["content"][0]["text"], response["temperature"]) == (text, 2)
        assert (
            ok(http.post("/v1/completions", json={"model": "chat", "prompt": "a"}))["usage"]["completion_tokens"] == 9
        )
        assert channel.call("substrate.v1.Inference", "Generate", model="chat", messages=HELLO).text == text
        assert client.generate("chat", "Hello") == text

        assert client.embed("embed", LONG) == client.embed("embed", LONG, truncate=True)
        assert channel.call("substrate.v1.Inference", "Embed", model="embed", input=[LONG]).embeddings
        with pytest.raises(RequestError, match="tokens"):
            client.embed("embed", LONG, truncate=False)


def test_a_default_never_fails_a_request_that_would_be_served_without_it(site, tiny):
    pair = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    with site.http() as http:
        context = ok(http.get("/v1/models/chat"))["max_model_len"]
        ok(put(http, "wide", tiny, defaults={"stop": ",", "max_tokens": context - 30}))
        wanted = {"type": "json_schema", "json_schema": {"schema": pair}}
        assert json.loads(answer(http, model="wide", response_format=wanted)[0]) == [1, 1]
        body = {"model": "wide", "input": "a", "text": {"format": {"type": "json_schema", "schema": pair}}}
        assert json.loads(ok(http.post("/v1/responses", json=body))["output"][0]["content"][0]["text"]) == [1, 1]
        long = {"model": "wide", "prompt": [65] * (context - 5), "ignore_eos": True, "stop": []}
        assert ok(http.post("/v1/completions", json=long))["usage"]["completion_tokens"] == 5
        assert refusal(http.post("/v1/completions", json=long | {"max_tokens": 6}))[1] == "context_length_exceeded"


def test_a_swap_keeps_them_unless_it_gives_its_own(site, tiny):
    def add(*flags):
        done = run_command("models", "add", "other", tiny, *flags, "--base-url", site.url, "--api-key", KEY, "--json")
        return json.loads(done.stdout)["defaults"]

    wanted = {"temperature": 0.3, "reasoning_effort": "none", "stop": ["a,b"]}
    assert add("--defaults", 'temperature=0.3, reasoning_effort=none,stop=["a,b"]') == wanted
    with site.http() as http:
        assert ok(put(http, "other", tiny))["defaults"] == wanted
        assert ok(put(http, "other", tiny, defaults={}))["defaults"] == {}


@pytest.mark.parametrize(
    ("defaults", "words"),
    [({"truncate": True}, "takes no default truncate"), ({"temperature": 3}, "<= 2"), ({"temp": 1}, "`temp`")],
)
def test_one_that_could_not_apply_is_refused_and_changes_nothing(site, tiny, defaults, words):
    with site.http() as http:
        status, _, message = refusal(put(http, "chat", tiny, defaults=defaults))
        assert (status, words in message) == (400, True)
        assert rows(http.get("/v1/admin/models"))["chat"]["defaults"] == {"temperature": 2, "max_tokens": 9}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("defaults = 0.3", "defaults: it takes a table"),
        ("defaults.temprature = 0.3", "did you mean temperature"),
        ("defaults = {top_p = 90}", "defaults.top_p: .*<= 1"),
    ],
)
def test_a_slip_in_the_file_names_its_key(tmp_path, line, words):
    (path := tmp_path / "site.toml").write_text(f'[models.chat]\nsource = "a/b"\n{line}')
    with pytest.raises(SetupError, match=words):
        read_config(path)
