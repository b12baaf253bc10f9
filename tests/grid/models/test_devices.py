"""A Grid of two nodes: `a` has a processor, and `g` also a GPU that is Triton's interpreter."""

import json
import os

import pytest

from tests.support.adapters import make_adapter
from tests.support.admin import complete, ok, put, refusal
from tests.support.checkpoints import make_checkpoint
from tests.support.grids import computed_by, grid_of
from tests.support.servers import until

# Every Python process of the node runs this first.
INTERPRETING = """
from substrate.registry.blueprints import cuda
from tests.support.interpreter import interpreted_gpu

cuda.build_script = lambda *_: None
(held := interpreted_gpu()).__enter__()
"""


@pytest.mark.full
def test_nodes_of_both_kinds_share_models_and_streams(tmp_path):
    folder = make_checkpoint(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=128)
    (tmp_path / "sitecustomize.py").write_text(INTERPRETING)
    path = os.pathsep.join([str(tmp_path), os.getcwd(), os.environ.get("PYTHONPATH", "")])  # noqa: PTH109

    def versions():
        answers = [complete(grid["a"], name, max_tokens=1, prompt="x") for name in ("chat", "tuned")]
        return [(computed_by(each), grid.servers["a"].trace(each)["version"]) for each in answers]

    def drain(name, drained=True):
        ok(grid["a"].patch(f"/v1/admin/nodes/{name}", json={"drained": drained}))

    with grid_of(a=[f"chat={folder}"]) as grid:
        assert "and no node has one; use int8" in refusal(put(grid["a"], "chat", folder, weights="fp8"))[2]
        copy = make_checkpoint(tmp_path / "copy", num_hidden_layers=1, max_position_embeddings=128)
        grid.start("g", f"chat={copy}", "--device", "cuda,cpu", PYTHONPATH=path)  # a replica, by its version
        grid.wait_for_health()

        assert ok(put(grid["a"], "tuned", make_adapter(tmp_path / "lora", folder), base="chat"))["nodes"] == ["a", "g"]
        row = ok(put(grid["a"], "chat", folder, weights="fp8"))
        assert (row["weights"], row["error"]) == ("fp8", None)
        assert computed_by(complete(grid["a"], "chat", max_tokens=1, prompt="x")) == "g"
        until(lambda: grid.models("a")["chat"]["nodes"] == ["g"])

        assert ok(put(grid["a"], "chat", folder, weights="int8"))["nodes"] == ["a", "g"]
        until(lambda: grid.models("a")["tuned"]["nodes"] == ["a", "g"])
        drain("g")
        on_the_processor = versions()
        drain("g", False)
        drain("a")
        assert versions() == [("g", f"{version}-gpu") for _, version in on_the_processor]

        body = {"model": "tuned", "prompt": "x", "max_tokens": 100, "ignore_eos": True, "stream": True}
        with grid["a"].stream("POST", "/v1/completions", json=body) as answer:
            lines = filter(None, answer.iter_lines())
            assert (next(lines)[:7], computed_by(answer)) == ("data: {", "g")
            grid.kill("g")
            *_, last, done = lines
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        trace = grid.servers["a"].trace(answer)
        assert (trace["node"], trace["output_tokens"]) == ("a", 100)
