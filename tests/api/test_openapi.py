"""The OpenAPI document: that it is valid and whole, and that the server keeps to it."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import openapi_spec_validator
import pytest

from substrate.api.app import make_app
from substrate.api.openapi.operations import OPERATIONS
from tests.support import kinds
from tests.support.admin import bearer, new_key, ok
from tests.support.openapi import Checker
from tests.support.servers import KEY, named, serving, until

RESPONSE = {"model": "chat", "input": "hello", "max_output_tokens": 4}
MESSAGE = {"model": "chat", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 60}
REQUESTS = kinds.over_http("hello") | {"respond": ("/v1/responses", {"json": RESPONSE})}
TOOL = {"name": "stop", "parameters": {"type": "object", "additionalProperties": False}, "strict": True}
LABELS = {"classify": "ClassifyParameters", "classify as vllm": "ClassifyParameters", "depth": "DepthParameters"}
# These succeed only in a Grid, with real models, over a WebSocket, or never.
OTHERWISE_SHOWN = {
    "cancel_load",
    "change_node",
    "remove_node",
    "detect",
    "segment",
    "connect_robot",
    "connect_speaker",
} | {each.id for each in OPERATIONS.values() if {"404", "501"} & each.statuses.keys()}


@pytest.fixture(scope="module")
def closed_port():
    """It is ours for as long as the tests run, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="module")
def models(every_kind):
    """One for each route."""
    return named({name: source for name, source in every_kind.items() if name != "see"})


@pytest.fixture(scope="module")
def server(models):
    with serving(*models) as server:
        yield server


@pytest.fixture
def check(http):
    return Checker(ok(http.get("/openapi.json")))


def test_every_route_has_a_description_and_every_description_a_route():
    routes = make_app(Mock(grid=None)).router.routes()
    assert {f"{x.method} {x.resource.canonical}" for x in routes if x.method != "HEAD"} == set(OPERATIONS)


def test_the_document_is_valid_and_for_a_key_of_any_role(http):
    document = ok(http.get("/openapi.json", headers=bearer(new_key(http, "ops", role="monitor"))))
    openapi_spec_validator.validate(document, cls=openapi_spec_validator.OpenAPIV31SpecValidator)
    assert http.get("/openapi.json", headers={"Authorization": ""}).status_code == 401
    chat = document["paths"]["/v1/chat/completions"]["post"]
    assert {"Substrate-Budget-Ms", "Substrate-Metadata"} < {each["name"] for each in chat["parameters"]}
    assert (chat["security"], document["paths"]["/healthz"]["get"]["security"]) == ([{"key": []}], [])
    schemas = document["components"]["schemas"]
    assert {"type": "number", "minimum": 0, "maximum": 2} in schemas["ChatParameters"]["properties"]["temperature"][
        "anyOf"
    ]
    assert (schemas["NewKey"]["required"], schemas["NewPrice"]["required"]) == (["tenant"], ["input"])


def test_it_offers_nothing_that_a_route_always_refuses(http):
    document = ok(http.get("/openapi.json"))
    paced = {
        path
        for path, methods in document["paths"].items()
        if any(each["name"] == "Substrate-Token-Budget-Ms" for each in methods.get("post", {}).get("parameters", ()))
    }
    assert paced == {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
    assert not re.search('"diarized_json"|"word"', json.dumps(document["components"]["schemas"]["AudioForm"]))
    assert "[DONE]" not in json.dumps(document["paths"]["/v1/responses"])


def test_real_replies_of_every_route_keep_to_it(server, http, check, tiny, closed_port):
    def call(line, body=None, **options):
        return check(http.request(*line.split(), json=body, **options))

    def vary(name, **fields):
        path, options = REQUESTS[name]
        part = "json" if "json" in options else "data"
        return check(http.post(path, **options | {part: options[part] | fields}))

    call("PUT /v1/retention", {"keep_for": "1h"})
    call("PUT /v1/admin/prices/chat", {"input": 1})
    call("PUT /v1/admin/routes/mes", {"tenant": None, "url": f"http://{closed_port}/in"})
    call("GET /tokenizer_info")
    call("POST /tokenize", {"prompt": "hello", "return_token_strs": True})
    call("POST /detokenize", {"tokens": [104]})
    call("POST /v2/rerank", REQUESTS["rerank"][1]["json"])
    assert call("POST /v2/rerank", {"model": "absent"}).status_code == 400
    tools = {"tools": [{"name": "f", "input_schema": TOOL["parameters"]}], "tool_choice": {"type": "tool", "name": "f"}}
    for fields in ({}, tools, tools | {"stream": True}, {"stream": True}, {"model": "absent"}):
        call("POST /v1/messages", MESSAGE | fields)
    call("POST /v1/messages/count_tokens", MESSAGE)
    call("PUT /v1/admin/models/spare", {"source": str(tiny)})
    call("PATCH /v1/admin/tenants/robots", {"weight": 2})
    key = ok(call("POST /v1/admin/keys", {"tenant": "robots", "expires": "1h", "models": ["chat"]}))["id"]
    call(f"PATCH /v1/admin/keys/{key}", {"name": "arm"})
    call("POST /v1/traces/fallbacks", {"data": [{"id": "lost"}]})
    id = {name: vary(name) for name in REQUESTS if name != "see"}["chat"].headers["x-request-id"]
    for streamed in (False, True):
        vary("chat", logprobs=True, top_logprobs=2, stream=streamed).raise_for_status()
        vary("complete", logprobs=2, stream=streamed).raise_for_status()
        vary("respond", stream=streamed, text={"format": {"type": "json_object"}}).raise_for_status()
        calling = {"tool_choice": "required", "parallel_tool_calls": False, "ignore_eos": False, "stream": streamed}
        assert "arguments" in vary("chat", tools=[{"function": TOOL}], max_tokens=None, **calling).text
        assert (
            "arguments" in vary("respond", tools=[TOOL | {"type": "function"}], max_output_tokens=None, **calling).text
        )
    for form in ({"response_format": "verbose_json"}, {"response_format": "vtt"}, {"stream": "true"}):
        vary("transcribe", **form).raise_for_status()
    vary("embed", encoding_format="base64").raise_for_status()
    vary("rerank", return_documents=True).raise_for_status()
    assert "predicted_ms" in vary("chat", budget_ms=0.001).json()["error"]

    until(lambda: ok(http.get("/v1/usage"))["data"] and id in http.get("/v1/contents").text)
    for pattern in (pattern for pattern, methods in check.paths.items() if "get" in methods):
        call("GET " + pattern.format(name="words", version=1, id="lost", model="arm", file="theme.css"))
    for query in ("report?by=model,tenant,node&period=1h", "usage?by=key,node&period=day", "usage?format=csv"):
        call(f"GET /v1/{query}").raise_for_status()
    call("PATCH /v1/admin/nodes/other", {"drained": True})
    call("PUT /v1/admin/models/absent", {"source": str(tiny / "absent")})
    for line in ("POST {}/secret", "GET {}/refused", "DELETE {}/refused"):
        call(line.format("/v1/admin/routes/mes"))
    for path in ("loads/absent", "failures/absent", "tenants/robots"):
        call(f"DELETE /v1/admin/{path}")
    for path in (f"keys/{key}", "prices/chat", "routes/mes", "models/spare", "nodes/other"):
        call(f"DELETE /v1/admin/{path}")
    for line in (f"DELETE /v1/contents/{id}", "DELETE /v1/contents", "POST /v2/repository/index"):
        call(line)
    for line in ("POST /v2/models/words/generate", "POST /v1/responses/old", "DELETE /v1/responses/old"):
        call(line)
    assert call("GET /v2/models/absent").status_code == 404

    assert set(check.statuses) == {each.id for each in OPERATIONS.values()}
    assert {id for id, statuses in check.statuses.items() if 200 not in statuses} == OTHERWISE_SHOWN


def good_requests(folder, document, key):
    """By operation: what makes a drawn request one that can be answered."""
    good = {}
    for name in ("chat", "complete", "respond", "embed", "rerank", "act", "infer", "infer a version", *LABELS):
        path, options = REQUESTS[name]
        path = path.replace("words", "{name}").replace("versions/1", "versions/{version}")
        good[f"POST {path}"] = {"body": {x: y for x, y in options["json"].items() if x not in ("stop", "n", "echo")}}
    good["POST /v1/messages"] = good["POST /v1/messages/count_tokens"] = {"body": MESSAGE}
    good["POST /v2/rerank"] = good["POST /v1/rerank"]
    good["POST /tokenize"] = {"body": {"model": "chat", "prompt": "hello", "messages": None}}
    good["POST /detokenize"] = {"body": {"model": "chat", "tokens": [104]}}
    (folder / "speech.wav").write_bytes(REQUESTS["transcribe"][1]["files"]["file"][1])
    for name in ("transcribe", "translate"):
        good[f"POST {REQUESTS[name][0]}"] = {"body": {"model": "speech"}, "files": {"file": str(folder / "speech.wav")}}
    # These seldom fit the rest of a request, and those that take a value of any type are refused.
    without = ["budget_ms", "token_budget_ms", "best_of", "max_completion_tokens", "logit_bias", "noise", "outputs"]
    without += ["language", "metadata", "parameters", "dimensions", "tool_choice"]
    without += ["min_tokens", "stop_token_ids", "guided_regex", "guided_choice", "structured_outputs"]
    schemas = document["components"]["schemas"]
    for each in ("ChatParameters", "ResponseParameters", "MessageParameters", "EmbeddingParameters"):
        without += [name for name, x in schemas[each]["properties"].items() if not {"type", "anyOf"} & x.keys()]
    good = {label: each | {"without": without} for label, each in good.items()}
    for name, schema in LABELS.items():
        good[f"POST {REQUESTS[name][0]}"]["without"] = list(schemas[schema]["properties"])
    good["PUT /v1/admin/models/{name}"] = {"without": list(schemas["ModelTerms"]["properties"])}
    good["PUT /v1/admin/models/{name}"]["body"] = {"source": ""}
    good["PUT /v1/admin/routes/{name}"] = {"body": {"tenant": None}, "without": ["secret", "topic", "mqtt_version"]}
    good["PUT /v1/retention"] = {"body": {"keep_for": 60}}
    good["POST /v1/admin/keys"] = {"body": {"tenant": "fuzzed"}, "without": ["expires", "networks"]}
    for path, methods in document["paths"].items():
        names = {"name": "spare" if "admin" in path else "words", "model": "spare", "version": "1", "file": "theme.css"}
        names["id"] = key if "admin" in path else "lost"
        for method in methods:
            each = good.setdefault(f"{method.upper()} {path}", {})
            each["path"] = {name: names[name] for name in re.findall(r"{(\w+)}", path)}
    return good


@pytest.mark.full
def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(models, bert, closed_port, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with serving(*models, HF_HUB_OFFLINE="1") as server, server.http() as http:
        ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": "lost"}]}))
        places = {
            "source": [str(bert), str(empty), f"http://{closed_port}/v1"],
            "url": [f"http://{closed_port}/in", f"mqtt://{closed_port}", "nowhere"],
        }
        good = good_requests(tmp_path, ok(http.get("/openapi.json")), ok(new_key(http, "fuzzed"))["id"])
        (tmp_path / "given").write_text(json.dumps({"good": good, "places": places, "log": str(tmp_path / "log")}))
        (tmp_path / "schemathesis.toml").write_text("[phases.coverage]\nunexpected-methods = []\n")
        checks = "status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {KEY}", "--checks", f"{checks},response_headers_conformance"),
            *("--seed", "1", "--max-examples", "20", "--phases", "coverage,fuzzing", "--no-shrink"),
            *("--suppress-health-check", "all", "--generation-database", "none", "--max-redirects", "0"),
            *("--request-timeout", "120"),  # a model that is added may have to be compiled
        ]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzzing_hooks.py")), "FUZZING_GIVEN": "given"}
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert not re.findall(".* ERROR .*|Traceback", server.log.read_text())  # as a fault in mid-stream has no status

    # Its own check of server errors would take a refused budget for one.
    replies = {tuple(line.split(" ", 1)) for line in (tmp_path / "log").read_text().splitlines()}
    assert not [label for status, label in replies if status == "500"]
    unanswered = {each.id for label, each in OPERATIONS.items() if ("200", label) not in replies}
    need_a_past = {"delete_content", "discard_refused", "dismiss_failure"}
    assert unanswered <= OTHERWISE_SHOWN | need_a_past | {"get_openapi"}  # it leaves out its own source
