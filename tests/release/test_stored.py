"""Every release's data folder opens whole. record.py makes one; a released one is never changed."""

import base64
import ctypes
import hashlib
import json
import shutil

import httpx
import msgspec
import pytest

from substrate.backends.cpu import abi
from substrate.compiler import first_release, layout
from substrate.compiler.patches import PATCHES_VERSION
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.bundles.manifest import CALLS_VERSION, Manifest, is_callable, relied_on
from substrate.registry.bundles.reading import FirstBundled
from tests.release.stored import DATA, offline_hub, site
from tests.support.admin import bearer, complete, ok, refusal
from tests.support.architectures import SETTINGS, save_model
from tests.support.destinations import route_when
from tests.support.servers import until

each_release = pytest.mark.parametrize("release", sorted(DATA.iterdir()), ids=lambda path: path.name)
# Digests of `relied_on` for each test model, from the plans that the code of 0.1.0 makes.
PLANNED_BY_THE_FIRST_RELEASE = {
    "bert": "81186fd7f31be3bc",
    "gemma3": "9bfb199f6ef3b388",
    "gemma3_text": "1b34b3f096ba40ff",
    "idefics": "7162d6c8b9c5cbfa",
    "mistral": "87340c1780456780",
    "phi3": "6c922a4c3275dec2",
    "policy": "003cbb2ae2a4058b",
    "qwen2": "184f0cacc8d376ae",
    "qwen3": "a6ba5e5109ba10fb",
    "qwen3_moe": "7c1cfcdeb28e8ffa",
    "reranker": "52b02e6a186341a0",
    "tiny": "9811957cdb78c743",
    "whisper": "4197944b3cd3b9be",
}


def as_then(folder, weights="int8"):
    kind = Checkpoint if (folder / "backbone").exists() else FirstBundled  # a bundle has a policy's backbone elsewhere
    return CompiledBlueprint(kind(str(folder), folder), weights, sizes=first_release.SIZES)


def as_recorded(found, recorded):
    """`found`, without the fields that later releases have added."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {name: as_recorded(found[name], recorded[name]) for name in recorded if name in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return list(map(as_recorded, found, recorded))
    return found


def check_records(http, recorded):
    for path, rows in recorded["lists"].items():
        assert rows and as_recorded(ok(http.get(path))["data"], rows) == rows, path
    export = http.get("/v1/contents?until=2999-01-01", headers=bearer(recorded["keys"]["owner"]))
    lines = list(map(json.loads, export.text.splitlines()))
    assert lines and as_recorded(lines, recorded["contents"]) == recorded["contents"]
    assert ok(http.get("/status"))["regions"][0]["since"] == recorded["up_since"]


def check_delivery(http, hook, recorded):
    """The webhook takes only what is signed with the route's secret."""
    hook.answer = lambda _: 204
    assert route_when(http, "mes", lambda row: not row["backlog"])["delivered"] == 2
    assert hook.taken == [recorded["undelivered"]]
    assert hook.tries[-1][1]["Authorization"] == f"Basic {base64.b64encode(b'line:password').decode()}"


def check_keys(http, recorded):
    def metered():
        return sum(row["requests"] for row in ok(http.get("/v1/usage"))["data"])

    keys, before = {name: bearer(key) for name, key in recorded["keys"].items()}, metered()
    ok(complete(http, "private", keys["owner"]))
    ok(complete(http, "chat", keys["limited"]))
    assert complete(http, "private", keys["limited"]).status_code in (403, 404)
    assert refusal(complete(http, "chat", keys["spent"]))[:2] == (429, "insufficient_quota")
    assert refusal(complete(http, "chat", keys["revoked"])) == (401, "invalid_api_key", "the key has been revoked")
    until(lambda: metered() == before + 2)


@each_release
def test_its_records_are_all_there_its_result_is_delivered_and_its_keys_work(release, tiny, tmp_path):
    recorded = json.loads((release / "recorded.json").read_text())
    folder, hub = shutil.copytree(release / "folder", tmp_path / "data"), offline_hub(tmp_path / "hub", tiny)
    with site(folder, hub, recorded["webhook"]) as (server, hook):
        with httpx.Client(base_url=server.url, headers=bearer(recorded["keys"]["admin"]), timeout=120) as http:
            check_records(http, recorded)
            check_delivery(http, hook, recorded)
            check_keys(http, recorded)
        assert "ERROR" not in server.log.read_text()


@each_release
def test_the_manifest_of_its_bundle_is_read_whole(release):
    text = (release / "bundle.json").read_bytes()
    read = msgspec.to_builtins(msgspec.json.decode(text, type=Manifest))
    assert as_recorded(read, json.loads(text)) == json.loads(text)


def test_the_first_releases_bundle_is_still_accepted(tiny, monkeypatch):
    stored = msgspec.json.decode((DATA / "0.1.0" / "bundle.json").read_bytes(), type=Manifest)
    assert is_callable(stored, as_then(tiny))
    assert not is_callable(stored, as_then(tiny, "int4"))
    for name in ("CALLS_VERSION", "PATCHES_VERSION"):
        with monkeypatch.context() as patch:
            patch.setattr(f"substrate.registry.bundles.manifest.{name}", 2)
            assert not is_callable(stored, as_then(tiny))


def test_steps_are_still_laid_out_as_the_first_releases_programs_read_them():
    """If this or the next test fails, `is_callable` accepts bundles that the server can no longer run."""

    def fields(structure):
        return " ".join(f"{name}:{ctypes.sizeof(kind)}" for name, kind in structure._fields_)

    assert (CALLS_VERSION, PATCHES_VERSION) == (1, 1)
    structures = layout.Step, layout.Span, layout.SampleRequest, layout.LogitBias, layout.SampledToken, abi.Run
    assert list(map(fields, structures)) == [
        "weights:8 scratch:8 cache:8 spans:8 tokens:8 row_spans:8 pages:8 requests:8 biases:8 sampled:8 "
        "span_count:4 row_count:4 page_count:4 request_count:4 bias_count:4 cache_pages:4 adapted:4 "
        "recurrences:8 coordinates:8",  # which they do not read
        "features:8 cross_kv:8 adapter:8 first_row:4 rows:4 position:4 table:4 second_segment:4 cross_filled:4 "
        "is_long:4",
        "allowed:8 row:4 given:4 alternatives:4 first_bias:4 bias_count:4 bloc:4 top_k:4 "
        "temperature:4 top_p:4 min_p:4 repetition_penalty:4 uniform:4",
        "token:4 count:4 repeated:4 bias:4",
        "token:4 logprob:4 top_tokens:80 top_logprobs:80",
        "count_tiles:8 run_tile:8 step:8 phases:4 phase:4 busy_ns:8 opened_ns:8 left:2048",
    ]


@pytest.mark.parametrize("name", PLANNED_BY_THE_FIRST_RELEASE)
def test_programs_are_still_given_the_memory_that_the_first_release_planned(request, tmp_path, name):
    folder = save_model(tmp_path, name) if name in SETTINGS else request.getfixturevalue(name)
    if name == "gemma3":
        (folder / "preprocessor_config.json").write_text("{}")
    plans = [plan for weights in ("int8", "int4", "bf16") for plan in as_then(folder, weights).plans]
    digest = hashlib.sha256(msgspec.json.encode(list(map(relied_on, plans)))).hexdigest()
    assert digest[:16] == PLANNED_BY_THE_FIRST_RELEASE[name]
