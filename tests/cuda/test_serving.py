"""A node whose device is the GPU, through the API."""

import asyncio
import json
import re
import subprocess
import sys
from functools import partialmethod
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from substrate.backends.cuda import gpu as gpus
from substrate.backends.cuda import resident, room
from substrate.backends.cuda.gpu import Gpu
from substrate.compiler.build import best_instruction_set
from substrate.core.errors import SetupError, UnavailableError
from substrate.engine.process import DeviceSpec
from substrate.engine.scheduler import speculation
from substrate.registry.blueprints import cuda, network
from substrate.registry.blueprints.sources import Source
from substrate.registry.bundles.writing import write_bundle
from substrate.server.engine import open_device
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import put, refusal, rows
from tests.support.checkpoints import RECITAL, make_checkpoint, make_reciter
from tests.support.families import FULL, add_draft_head, save_family
from tests.support.interpreter import InterpretedGpu
from tests.support.programs import load_on_the_gpu, log_softmax, reference_logits, tensors_of
from tests.support.servers import EnginesHere, run_command, serving_here
from tests.support.shapes import LLAMAS

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 48}


def no_room(*_):
    raise torch.OutOfMemoryError


async def test_it_serves_and_outlives_loads_that_fail(tmp_path, gpu, monkeypatch, tiny):
    compiled = []
    monkeypatch.setattr(cuda, "build_script", lambda *each: compiled.append(each))  # test_compiling.py has that
    for kind in (Gpu, InterpretedGpu):
        monkeypatch.setattr(kind, "free_bytes", lambda _: 2**32)
    folder, affine = make_reciter(tmp_path / "reciter", **SMALL), graphs.saved(tmp_path, graphs.AFFINE)
    async with serving_here(
        memory=2**40, devices=["cuda"], engines=EnginesHere(open_device), chat=folder, affine=affine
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
        base, adapter = (server.node.catalog.served[name].model.version for name in ("chat", "tuned"))
        assert base == Source(str(folder)).read().find_version() + "-gpu"
        assert adapter.endswith("-gpu")

        # It has no weights to read, and --memory claims more than the GPU has.
        (huge := tmp_path / "huge").mkdir()
        (huge / "config.json").write_text(json.dumps(LLAMAS["8B"]))
        compiled.clear()
        _, code, message = refusal(await add("huge", huge))
        needed = re.search(r"needs ([\d.]+) GiB of memory, and there is 4.00 GiB", message)
        assert (code, compiled) == ("insufficient_memory", [])
        assert float(needed[1]) > 8e9 / 2**30
        monkeypatch.setattr(resident, "allocate", no_room)
        monkeypatch.setattr(room, "allocate", no_room)
        failed, said = await asyncio.gather(add("chat", tiny), say())
        assert "has no room for" in failed.text
        assert said == await say() == plain


@pytest.mark.full
async def test_it_serves_a_recurrent_model_that_drafts_with_its_own_head(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "build_script", lambda *_: None)
    monkeypatch.setattr(speculation, "_MARGIN", 0)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL], "max_position_embeddings": 32}
    folder = add_draft_head(
        save_family(tmp_path, "qwen3_5", linear_num_key_heads=1, linear_num_value_heads=1, **layers)
    )
    tokens = [256, 10, 20, 30]
    body = {"model": "chat", "prompt": [*tokens], "temperature": 0, "max_tokens": 4, "logprobs": 0}
    expected = []
    for _ in range(4):
        scores = log_softmax(reference_logits(folder, tokens)[-1])
        tokens.append(int(scores.argmax()))
        expected.append(scores.max())
    async with serving_here(memory=2**30, devices=["cuda"], engines=EnginesHere(open_device), chat=folder) as server:
        (choice,) = (await server.http.post("/v1/completions", json=body)).json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.05)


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


def reader_of(folder):
    blueprint = Source(str(folder), capability=90).read()
    return blueprint, blueprint.open_weights(blueprint.find_version())


def stored_as(dtype, edit=lambda _: None):
    def store(tensors):
        edit(tensors)
        tensors |= {name: values.astype(dtype) for name, values in tensors.items()}

    return store


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_weights_travel_in_their_stored_type_and_are_widened_on_the_gpu(tmp_path, gpu, dtype):
    blueprint, read = reader_of(make_checkpoint(tmp_path, edit=stored_as(dtype), **SMALL))
    stored = load_file(tmp_path / "model.safetensors")
    for weight in blueprint.network.weights:
        send = mock.Mock(wraps=torch.Tensor.to)
        with mock.patch.object(torch.Tensor, "to", partialmethod(send)):
            wide = read(weight, 3, 10**6)
        assert [call.args[0].element_size() for call in send.call_args_list] == [np.dtype(dtype).itemsize]
        assert (wide.dtype, wide.device) == (torch.float32, gpus.the_gpu().where)
        assert np.array_equal(wide.cpu().numpy(), stored[weight.name][3:].astype(np.float32))


def test_a_convolution_is_read_as_the_processor_reads_it(whisper, gpu):
    blueprint, read = reader_of(whisper)
    weight = next(each for each in blueprint.network.weights if len(each.shape) > 2)
    assert np.array_equal(read(weight, 1, 5).cpu().numpy(), tensors_of(blueprint).read(weight, 1, 5))


@pytest.mark.parametrize(
    ("value", "said"), [(np.nan, "is damaged"), (-np.inf, "is damaged"), (-1e20, "is damaged"), (7, "but they differ")]
)
def test_the_gpu_refuses_the_weights_that_the_processor_refuses(tmp_path, gpu, value, said):
    def spoil(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["model.embed_tokens.weight"][5, 9] = value

    edit = stored_as(ml_dtypes.bfloat16, spoil)
    blueprint, read = reader_of(make_checkpoint(tmp_path, edit=edit, tie_word_embeddings=True, **SMALL))
    weight = next(each for each in blueprint.network.weights if "embed_tokens" in each.name)
    assert len(read(weight, 0, 5)) == 5
    with pytest.raises(SetupError, match=said) as here:
        read(weight, 0, 6)
    with pytest.raises(SetupError) as there:
        tensors_of(blueprint).read(weight)
    assert here.value.message == there.value.message


def test_only_the_same_weights_share_a_version(tiny):
    def version(weights, capability):
        return Source(str(tiny), weights, capability=capability).read().find_version()

    assert version("bf16", 0) == version("bf16", 90)
    assert version("int8", 80) == version("int8", 90)
    others = [version(weights, capability) for weights in ("int8", "int4") for capability in (0, 90)]
    assert len({*others, version("bf16", 0), version("fp8", 90)}) == 6


def test_fp8_is_refused_where_it_cannot_run(tiny, tmp_path):
    with pytest.raises(SetupError, match=r"8\.9 or more, and this one has 8\.6; use int8"):
        Source(str(tiny), "fp8", capability=86).read()
    with pytest.raises(SetupError, match=r"8\.9 or more, and this would be compiled for a processor; use int8"):
        Source(str(tiny), "fp8").read()
    with pytest.raises(SetupError, match="would be compiled for a processor"):
        write_bundle(str(tiny), "fp8", "portable", tmp_path / "tiny.bundle", lambda *_: None)
    assert list(tmp_path.iterdir()) == []


def test_fp8_is_planned_for_a_model_and_not_for_its_draft(tiny):
    with mock.patch.object(network, "plan_program", wraps=network.plan_program) as plan:
        assert Source(str(tiny), "fp8", capability=89, draft=bytes(tiny)).read().weights == "fp8"
    assert [(call.args[1], call.args[3]) for call in plan.call_args_list] == [(8, True), (8, False)]


@pytest.mark.full
async def test_fp8_as_the_default_leaves_other_kinds_of_weights_alone(tiny, tmp_path):
    write_bundle(str(tiny), "int8", best_instruction_set(), bundle := tmp_path / "tiny.bundle", lambda *_: None)
    async with serving_here(weights="fp8", affine=graphs.saved(tmp_path, graphs.AFFINE), bundled=bundle) as server:
        listed = rows(await server.http.get("/v1/admin/models"))
        assert {name: row["weights"] for name, row in listed.items()} == {"affine": None, "bundled": "int8"}
        status, _, message = refusal(await put(server.http, "chat", tiny))
        assert (status, "fp8 weights need a GPU" in message) == (400, True)


@pytest.mark.full
def test_compiling_does_not_import_pytorch(tiny):
    read = f"Source({str(tiny)!r}, 'bf16', capability=90).read().build(print)"
    code = f"from substrate.registry.blueprints.builder import Source, sys; {read}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "False"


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
