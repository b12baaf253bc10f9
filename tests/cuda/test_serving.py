"""A node whose device is the GPU, through the API."""

import asyncio
import sys

import pytest
import torch

from substrate.backends.cuda import resident, room
from substrate.core.errors import SetupError, UnavailableError
from substrate.engine.process import DeviceSpec
from substrate.registry.blueprints import cuda
from substrate.registry.blueprints.sources import Source
from substrate.registry.bundles.writing import write_bundle
from substrate.server.engine import open_device
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.checkpoints import RECITAL, make_checkpoint, make_reciter
from tests.support.programs import load_on_the_gpu
from tests.support.servers import EnginesHere, run_command, serving_here

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 48}


def no_room(*_):
    raise torch.OutOfMemoryError


async def test_it_serves_and_outlives_loads_that_fail(tmp_path, gpu, monkeypatch, tiny):
    monkeypatch.setattr(cuda, "build_script", lambda *_: None)  # test_compiling.py has that
    folder, affine = make_reciter(tmp_path / "reciter", **SMALL), graphs.saved(tmp_path, graphs.AFFINE)
    async with serving_here(
        memory=2**31, devices=["cuda"], engines=EnginesHere(open_device), chat=folder, affine=affine
    ) as server:

        async def say(model="chat"):
            body = {"model": model, "messages": [{"role": "user", "content": "?"}], "temperature": 0, "max_tokens": 2}
            return (await server.http.post("/v1/chat/completions", json=body)).json()["choices"][0]["message"][
                "content"
            ]

        async def add(name, source, **more):
            return await server.http.put(f"/v1/admin/models/{name}", json={"source": str(source)} | more)

        assert (await add("tuned", make_adapter(tmp_path / "lora", folder, strength=5), base="chat")).is_success
        plain, tuned = await asyncio.gather(say(), say("tuned"))
        assert plain == RECITAL[:2] != tuned
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}]
        assert graphs.values(await server.http.post("/v2/models/affine/infer", json={"inputs": inputs})) == [1, 2, 3]
        assert server.node.catalog.served["chat"].model.version == Source(str(folder)).read().find_version()

        (huge := make_checkpoint(tmp_path / "huge") / "config.json").write_text(
            huge.read_text().replace("264", "999999").replace("96", "960")
        )
        assert "GiB of memory, and there is 2.00 GiB" in (await add("huge", huge.parent)).text
        monkeypatch.setattr(resident, "allocate", no_room)
        monkeypatch.setattr(room, "allocate", no_room)
        failed, said = await asyncio.gather(add("chat", tiny), say())
        assert "has no room for" in failed.text
        assert said == await say() == plain


def test_a_model_comes_back_only_with_the_weights_that_it_had(tmp_path, gpu):
    program = load_on_the_gpu(make_checkpoint(tmp_path))
    program.unload()
    program.load()
    program.unload()
    make_checkpoint(tmp_path, seed=1)
    with pytest.raises(SetupError, match="has changed since it was added"):
        program.load()


def test_memories_are_set_aside_at_load_and_come_back(whisper, gpu, monkeypatch):
    program = load_on_the_gpu(whisper, pages=1)
    monkeypatch.setattr(room, "allocate", no_room)
    held = []
    with pytest.raises(UnavailableError, match="no room for another sequence"):
        held.extend(program.new_cross_kv() for _ in range(100))
    assert len({memory.address for memory in held}) == len(held) >= 16
    address = held.pop().address
    assert program.new_cross_kv().address == address


def test_a_bundle_for_a_processor_is_refused(tiny, tmp_path):
    write_bundle(str(tiny), "int8", "portable", bundle := tmp_path / "tiny.bundle", lambda *_: None)
    with pytest.raises(SetupError, match="holds programs for a processor"):
        Source(str(bundle), capability=90).read()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delattr("substrate.backends.cuda.gpu")
    monkeypatch.delitem(sys.modules, "substrate.backends.cuda.gpu")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SetupError, match=r"needs triton; .*\[server,cuda\]"):
        open_device(DeviceSpec("cuda", 1))


def test_a_missing_gpu_gives_one_line(tmp_path):
    result = run_command("serve", "--device", "cuda", "--port", 0, "--data-dir", tmp_path, CUDA_VISIBLE_DEVICES="")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert ("no NVIDIA GPU answers" if torch.version.cuda else "was built without CUDA") in line
