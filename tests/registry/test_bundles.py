"""Bundles, from `substrate compile --out` to a server that has no compiler and no cache."""

import json
import shutil
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate import Client
from substrate.compiler.build import best_instruction_set
from substrate.core.errors import SetupError
from substrate.core.progress import silent
from substrate.registry.blueprints.sources import Source
from substrate.registry.bundles.writing import write_bundle
from tests.support.adapters import make_adapter
from tests.support.admin import complete, ok, put, refusal, rows, scores
from tests.support.damage import edited, overwritten
from tests.support.gguf_files import write_gguf
from tests.support.media import bursts, image_part, recorded, speckles
from tests.support.policies import OBSERVATION
from tests.support.servers import KEY, run_command, serving, serving_here


@pytest.fixture(scope="module")
def bundle(tiny, tmp_path_factory):
    write_bundle(str(tiny), "int8", "portable", path := tmp_path_factory.mktemp("bundle") / "tiny.bundle", silent)
    return path


def rewritten(bundle, path, edit):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("bundle.json"))
    edit(manifest, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"bundle.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, data)
    return path


@pytest.mark.full
def test_every_kind_is_served_with_no_compiler_no_cache_and_no_checkpoint(
    tiny, bert, whisper, idefics, policy, tmp_path
):
    def answers(server):
        with server.http() as http:
            look = {"messages": [{"role": "user", "content": [image_part(speckles())]}], "temperature": 0}
            speech = {"files": {"file": recorded(bursts(2))}, "data": {"model": "speech"}}
            ok(put(http, "tuned", adapter, base="chat"))
            return [
                {name: row["version"] for name, row in rows(http.get("/v1/admin/models")).items()},
                [scores(complete(http, name)) for name in ("chat", "tuned")],
                ok(http.post("/v1/embeddings", json={"model": "embed", "input": "pallet"}))["data"],
                ok(http.post("/v1/audio/transcriptions", **speech)),
                ok(http.post("/v1/chat/completions", json={"model": "see", "max_tokens": 9} | look))["choices"],
                Client(api_key=KEY, base_url=server.url).act("arm", seed=1, **OBSERVATION),
            ]

    sources, adapter = {"chat": tiny, "embed": bert, "speech": whisper, "see": idefics, "arm": policy}, tmp_path / "a"
    make_adapter(adapter, tiny)
    for name, source in sources.items():
        made = run_command("compile", source, "--out", tmp_path / f"{name}.bundle", "--json")
        assert json.loads(made.stdout)["bytes"] == (tmp_path / f"{name}.bundle").stat().st_size
    with serving(*(f"{name}={source}" for name, source in sources.items())) as server:
        expected = answers(server)
    bare = {"PATH": "", "CC": "absent", "XDG_CACHE_HOME": f"{tmp_path}/cache", "HF_HOME": f"{tmp_path}/hub"}
    assert "not a program" in run_command("compile", tiny, **bare).stderr
    with serving(*(f"{name}={tmp_path}/{name}.bundle" for name in sources), HF_HUB_OFFLINE="1", **bare) as server:
        assert answers(server) == expected


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m, _: m["processor"].update(machine="riscv64"), "is for riscv64 with portable, and this processor is"),
        (lambda m, _: m["processor"].update(instruction_set="amx"), "with amx, and this processor is"),
        (lambda m, _: m.update(fingerprint="0", made_by="9.9"), r"made by another Substrate \(9.9\)"),
        (lambda m, _: m.update(format=1, made_by="0.0.9"), r"made by another Substrate \(0.0.9\)"),
        (lambda m, _: m.update(format=1, made_by="0.1.0", weights="bf16"), "made by another Substrate"),
        (lambda m, _: m.update(format=3, members=None), "has format 3, from a newer Substrate"),
        (lambda m, _: m.pop("members"), "no whole bundle"),
        (lambda m, _: m["members"].pop("checkpoint/generation_config.json"), "does not list 'checkpoint/generation_c"),
        (lambda _, files: files.pop("built/weights-0"), "damaged: built/weights-0"),
        (lambda _, f: f.update({"built/program-0": f["built/program-0"][::-1]}), "damaged: built/program-0"),
    ],
)
def test_a_bundle_that_cannot_be_trusted_here_is_refused_with_the_reason(bundle, tmp_path, edit, words):
    with pytest.raises(SetupError, match=words):
        Source(str(rewritten(bundle, tmp_path / "edited", edit))).read()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "no whole bundle"),
        (lambda _: b"", "no whole bundle"),
        (lambda data: data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:], "does not match its checksum"),
    ],
)
async def test_a_bad_copy_leaves_the_old_version_serving(bundle, tmp_path, damage, words):
    (copy := tmp_path / "copy").write_bytes(damage(bundle.read_bytes()))
    async with serving_here(m=bundle) as inside:
        before = scores(await complete(inside.http, "m"))
        status, code, message = refusal(await put(inside.http, "m", copy))
        assert (status, code, words in message) == (400, "load_failed", True)
        assert scores(await complete(inside.http, "m")) == before


@settings(max_examples=40)
@given(st.booleans(), st.data())
def test_a_damaged_manifest_or_archive_is_refused_or_gives_the_same_files(bundle, in_manifest, data):
    def edit(manifest, _):
        changed = data.draw(edited(manifest))
        manifest.clear()
        manifest |= changed

    def files_of(path):
        blueprint = Source(str(path)).read()
        blueprint.load(built := blueprint.build(), 4)
        return {name: file.read_bytes() for name, file in built.files.items()}

    if in_manifest:
        rewritten(bundle, path := bundle.with_name("damaged"), edit)
    else:
        (path := bundle.with_name("damaged")).write_bytes(data.draw(overwritten(bundle.read_bytes())))
    try:
        files = files_of(path)
    except SetupError as error:
        assert str(path) in error.message
    else:
        assert files == files_of(bundle)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, 99])
def test_a_manifest_that_is_wrongly_marked_as_compressed_is_refused(bundle, tmp_path, method):
    with zipfile.ZipFile(bundle) as archive:
        (data := bytearray(bundle.read_bytes()))[archive.start_dir + 10] = method
    (tmp_path / "marked").write_bytes(data)
    with pytest.raises(SetupError, match="no whole bundle"):
        Source(str(tmp_path / "marked")).read()


def test_a_path_in_the_home_of_an_unknown_user_is_no_file():
    with pytest.raises(SetupError, match="there is no file ~no-such-user"):
        Source("~no-such-user/model.onnx").read()


def test_files_lost_from_the_cache_are_unpacked_again(bundle):
    weights = Source(str(bundle)).read().build().files["weights-0"]
    whole = weights.read_bytes()
    shutil.rmtree(weights.parent)
    assert Source(str(bundle)).read().build().files["weights-0"].read_bytes() == whole


def test_a_bundle_that_cannot_be_written_says_why(tiny, tmp_path):
    result = run_command("compile", tiny, "--out", tmp_path / "absent" / "tiny.bundle")
    assert (result.returncode, "cannot write" in result.stderr, "Traceback" in result.stderr) == (1, True, False)


async def test_a_gguf_file_is_bundled_in_its_default_format_and_takes_an_adapter(tiny, tmp_path):
    source, adapter = write_gguf(tmp_path / "m.gguf", tiny), make_adapter(tmp_path / "adapter", tiny)
    shutil.copy(tiny / "tokenizer.json", adapter)
    assert write_bundle(str(source), None, best_instruction_set(), tmp_path / "m.bundle", silent).weights == "int5"
    async with serving_here(file=source, bundle=tmp_path / "m.bundle") as inside:
        for base in ("file", "bundle"):
            ok(await put(inside.http, f"{base}-tuned", adapter, base=base))
        answers = [scores(await complete(inside.http, x)) for x in ("file", "bundle", "file-tuned", "bundle-tuned")]
    assert answers[0] == answers[1] != answers[2] == answers[3]
