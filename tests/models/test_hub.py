"""Downloads, from a hub of the test's own."""

import shutil

import numpy as np
import pytest

from tests.support import graphs
from tests.support.admin import complete, ok, put, refusal, rows, scores
from tests.support.checkpoints import make_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.hub import running_hub
from tests.support.servers import run_command, serving, until


@pytest.fixture
def hub(tmp_path):
    folder = make_checkpoint(tmp_path / "model", edit=lambda tensors: tensors.update(spare=np.zeros(3 << 20, "f")))
    (folder / "modeling.py").write_text("raise SystemExit")
    with running_hub(tmp_path / "hf") as hub:
        hub.commit = hub.push("org/model", folder)
        yield hub


def holding(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_download_shows_progress_takes_no_code_and_serves_again_without_the_hub(hub):
    assert "downloading model.safetensors (13 MB) 100%" in run_command("compile", "org/model", **hub.variables).stderr
    assert "modeling.py" not in hub.fetched
    assert "check the spelling" in run_command("compile", "org/typo", **hub.variables).stderr
    hub.down = True
    again = run_command("compile", "org/model", **hub.variables)
    assert (again.returncode, "earlier download" in again.stderr, "downloading" in again.stderr) == (0, True, False)


def test_a_start_asks_the_hub_nothing_about_a_cached_model_but_an_admins_add_does(hub):
    assert run_command("compile", "org/model", **hub.variables).returncode == 0
    hub.asked = 0
    with serving("org/model", **hub.variables) as server, server.http() as http:
        assert hub.asked == 0
        assert http.put("/v1/admin/models/again", json={"source": "org/model"}).is_success
        assert hub.asked


def test_a_start_completes_what_another_program_downloaded_in_part(hub, tmp_path):
    assert run_command("compile", "org/model", **hub.variables).returncode == 0
    (lost,) = (tmp_path / "hf").glob("hub/*/snapshots/*/tokenizer_config.json")
    lost.unlink()
    with serving("org/model", **hub.variables):
        assert lost.exists()


def test_a_signal_does_not_wait_for_a_download(hub):
    hub.flowing.clear()
    with serving("org/model", until="Listening", **hub.variables) as server:
        until(lambda: "model.safetensors" in hub.fetched)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_model_keeps_its_commit_until_it_is_added_again(hub, tmp_path):
    def commits(http):
        return {name: row["commit"] for name, row in rows(http.get("/v1/admin/models")).items()}

    start = "declared=org/model", "--data-dir", tmp_path / "data"
    with serving(*start, **hub.variables) as server, server.http() as http:
        ok(put(http, "added", "https://huggingface.co/org/model"))
        before, newer = scores(complete(http, "added")), hub.push("org/model", make_checkpoint(tmp_path / "v2", seed=2))
        ok(put(http, "newer", "org/model"))
        ok(put(http, "older", f"org/model@{hub.commit}"))
        assert "has no such branch, tag or commit" in refusal(put(http, "added", "org/model@v9"))[2]
        expected = dict.fromkeys(["declared", "added", "older"], hub.commit) | {"newer": newer}
        assert commits(http) == expected
    shutil.rmtree(tmp_path / "hf/hub/models--org--model/snapshots" / hub.commit)
    with serving(*start, **hub.variables) as server, server.http() as http:
        assert commits(http) == expected
        assert [scores(complete(http, name)) == before for name in expected] == [True, True, True, False]
        assert ok(put(http, "declared", "org/model"))["commit"] == newer


def test_a_repository_of_gguf_or_onnx_is_served_and_one_of_pickles_says_what_to_do(hub, tiny, tmp_path):
    onnx_file = graphs.saved(tmp_path, graphs.AFFINE)
    hub.push("org/gguf", ggufs := holding(tmp_path / "gguf", {"m-Q4_K_M.gguf": b"not picked"}))
    write_gguf(ggufs / "m-Q8_0.gguf", tiny, "Q8_0", per_part=12)
    hub.push("org/mamba", holding(tmp_path / "mamba", {"mamba.gguf": b"not fetched"}))
    hub.architectures["org/mamba"] = {"architecture": "mamba"}
    hub.push("org/onnx", holding(tmp_path / "onnx", {"config.json": b"{}", "onnx/model.onnx": onnx_file.read_bytes()}))
    for id in ("org/pickles", "org/offered"):
        hub.push(id, holding(tmp_path / "pickles", {"config.json": b"{}", "pytorch_model.bin": b"", "model.onnx": b""}))
    hub.push("org/offered", tiny, "refs/pr/3")
    with serving("--data-dir", tmp_path / "data", **hub.variables) as server, server.http() as http:
        assert ok(put(http, "gguf", "org/gguf:q8_0"))["kind"] == "generate"
        assert ok(put(http, "onnx", "org/onnx", batch=True))["kind"] == "infer"
        assert "architecture 'mamba' is not supported" in refusal(put(http, "x", "org/mamba"))[2]
        assert sorted(hub.fetched) == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "onnx/model.onnx"]
        assert (
            "save_pretrained, and serve that folder; or serve org/pickles:model.onnx"
            in refusal(put(http, "x", "org/pickles"))[2]
        )
        assert "org/offered@refs/pr/3 has safetensors" in refusal(put(http, "x", "org/offered"))[2]
        ok(put(http, "offered", "org/offered@refs/pr/3"))
    hub.asked = 0
    with serving("--data-dir", tmp_path / "data", **hub.variables) as server, server.http() as http:
        assert [row["resident"] for row in rows(http.get("/v1/admin/models")).values()] == [True] * 3 and not hub.asked
