"""ONNX models in their own processes: batched, paused, killed and kept in their folders."""

import asyncio
import contextlib
import signal
import weakref
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from substrate.backends.arrays import as_tensor
from substrate.backends.onnx.files import Copy, OnnxFile, digest_of
from substrate.backends.onnx.memory import OUT_OF_MEMORY, Allowance, Pool
from substrate.backends.onnx.messages import SWEEP, Feed
from substrate.backends.onnx.program import OnnxProgram
from substrate.backends.onnx.session import reason_of
from substrate.core.errors import SetupError
from substrate.registry.blueprints.contract import Footprint
from substrate.registry.blueprints.foreign import OWN_MIB, BorrowingFootprint, OnnxBlueprint
from substrate.registry.listing import Listing
from substrate.registry.memory import SERVER_BYTES, MemoryBudget
from substrate.registry.model_list import ModelList
from substrate.registry.served import Served
from tests.support import graphs
from tests.support.admin import ok, put
from tests.support.graphs import infer, values
from tests.support.servers import KEY, eventually, run_command, serving, serving_here, until

FOR_EVER = np.array(2**62)


def process_of(path, parent=None):
    for child in psutil.Process(parent).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(f"/{path.name}") for word in child.cmdline()):
                return child
    return None


async def counting(inside, path):
    """A request that never ends, once its process is at work on it."""
    spent = (process := process_of(path)).cpu_times().user
    call = asyncio.create_task(infer(inside.http, "counter", {"x-request-id": "endless"}, turns=FOR_EVER))
    await eventually(lambda: process.cpu_times().user > spent + 0.05)
    return call, process


async def at_once(inside, model, requests):
    """The replies to requests that all wait behind one other, and the number of steps that they take."""
    inside.device.gate.clear()
    first = asyncio.create_task(infer(inside.http, model, **requests[0]))
    await eventually(lambda: inside.device.waiting)
    calls = asyncio.gather(*(infer(inside.http, model, **each) for each in requests))
    await eventually(lambda: inside.job_count == len(requests) + 1)
    steps = inside.device.steps
    inside.device.gate.set()
    assert (await first).status_code == 200
    return await calls, inside.device.steps - steps - 1


async def test_with_batch_callers_share_a_step_and_one_bad_row_fails_alone(tmp_path):
    async with serving_here() as inside:
        assert ok(await put(inside.http, "lookup", graphs.saved(tmp_path, graphs.LOOKUP), batch=True))["batch"] is True
        for asked, expected in [([[1], [2, 0], [1]], [200] * 3), ([[1], [7], [2]], [200, 400, 200])]:
            responses, steps = await at_once(inside, "lookup", [{"index": np.array(each)} for each in asked])
            assert ([response.status_code for response in responses], steps) == (expected, 1)
            for each, response in zip(asked, responses, strict=True):
                assert each == [7] or values(response) == [10 * (index + 1) for index in each]


async def test_without_batch_no_caller_changes_the_answer_of_another(tmp_path):
    """Its rows look independent on any input up to 100, as those of a dynamically quantised model may."""
    text = "(float[n] x) => (float[n] y) <float least = {100}> { top = ReduceMax(x) s = Max(top, least) y = Div(x, s) }"
    async with serving_here() as inside:
        ok(await put(inside.http, "scaled", path := graphs.saved(tmp_path, text), batch=True))
        assert not ok(await put(inside.http, "scaled", path))["batch"]
        responses, steps = await at_once(inside, "scaled", [{"x": np.float32([x])} for x in (50, 400)])
        assert (list(map(values, responses)), steps) == ([[0.5], [1]], 2)


async def test_batch_is_refused_where_there_are_no_rows_to_join(tmp_path, tiny):
    (folder := tmp_path / "folder.onnx").symlink_to(tiny)
    async with serving_here() as inside:
        for source, fields, words in [
            (graphs.saved(tmp_path, "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"), {}, "'x' FP32 [1, 4] has"),
            (graphs.saved(tmp_path, "(float[n] x) => (float[1] y) { y = ReduceMax(x) }"), {}, "'y' FP32 [1] has"),
            (folder, {}, "only an .onnx file"),
            (tiny, {"batch": False}, "only an .onnx file"),
            (tmp_path / "m.onnx", {"base": "chat"}, "an adapter takes no batch"),
            (f"{inside.http.base_url}/m.onnx", {}, "an upstream takes no batch"),
        ]:
            error = (await put(inside.http, "m", source, **{"batch": True} | fields)).json()["error"]
            assert (error["param"], words in error["message"]) == ("batch", True), error


def test_batch_comes_from_the_file_or_the_command_and_outlives_a_restart(tmp_path):
    path, data = graphs.saved(tmp_path, graphs.LOOKUP), ("--data-dir", tmp_path / "data")
    (config := tmp_path / "substrate.toml").write_text(f'[models.declared]\nsource = "{path.name}"\nbatch = true')
    with serving("--config", config, *data) as server:
        run_command("models", "add", "added", path, "--batch", SUBSTRATE_BASE_URL=server.url, SUBSTRATE_API_KEY=KEY)
        with server.http() as http:
            assert [row["batch"] for row in ok(http.get("/v1/admin/models"))["data"]] == [True, True]
    assert ModelList(tmp_path / "data", {}, {}).stored()["added"].batch


async def test_a_step_pauses_for_other_models_and_stops_when_its_caller_leaves(tmp_path, bert):
    async with serving_here(counter=(path := graphs.saved(tmp_path, graphs.COUNTER)), embed=bert) as inside:
        call, process = await counting(inside, path)
        inside.device.shut_after(0)
        body = {"model": "embed", "input": "a", "budget_ms": 60_000}
        urgent = asyncio.create_task(inside.http.post("/v1/embeddings", json=body))
        await eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        inside.device.shut_after(-1)
        inside.device.gate.set()
        assert (await urgent).status_code == 200
        await eventually(lambda: process.status() != psutil.STATUS_STOPPED)

        call.cancel()
        assert (await inside.trace("endless"))["outcome"] == "cancelled"
        await eventually(lambda: not inside.job_count and process.status() == psutil.STATUS_SLEEPING)
        assert values(await infer(inside.http, "counter", turns=np.array(5))) == [5]
        assert process_of(path) == process


async def test_a_killed_process_fails_only_what_it_held_and_is_replaced(tmp_path):
    path, other = graphs.saved(tmp_path, graphs.COUNTER), graphs.saved(tmp_path, graphs.LOOKUP)
    async with serving_here(counter=path, lookup=other) as inside:
        held, process = await counting(inside, path)
        waiting = asyncio.create_task(infer(inside.http, "counter", turns=np.array(3)))
        await eventually(lambda: inside.job_count == 2)
        process.kill()
        assert ((await held).status_code, (await held).headers["Substrate-Code"]) == (503, "model_crashed")
        assert values(await infer(inside.http, "lookup", index=np.array([1]))) == [20]
        assert values(await waiting) == [3]
        assert (await inside.trace("endless"))["outcome"] == "failed"

        (idle := process_of(path)).kill()
        await eventually(lambda: process_of(path) not in (None, idle))
        assert values(await infer(inside.http, "counter", turns=np.array(4))) == [4]
        assert (await inside.http.get("/healthz")).status_code == 200


async def test_a_run_that_never_ends_is_ended(tmp_path, monkeypatch):
    async with serving_here(counter=graphs.saved(tmp_path, graphs.COUNTER)) as inside:
        with monkeypatch.context() as patch:
            patch.setattr("substrate.backends.onnx.program.MAX_RUN_S", 0.2)
            assert (await infer(inside.http, "counter", turns=FOR_EVER)).status_code == 503
        assert values(await infer(inside.http, "counter", turns=np.array(2))) == [2]


async def test_a_version_answers_the_same_whatever_becomes_of_its_files(tmp_path):
    (weights := tmp_path / "model" / "parts" / "table").parent.mkdir(parents=True)
    weights.write_bytes(np.float32([1, 2, 3]).tobytes())
    path = with_weights_at(tmp_path / "model", "parts/table")
    async with serving_here(lookup=Listing(str(path), idle=0.05)) as inside:
        with weights.open("r+b") as file:
            file.write(np.float32([4, 5, 6]).tobytes())
        path.unlink()
        await eventually(lambda: not (inside.node.catalog.served["lookup"].loaded or process_of(path)))
        assert values(await infer(inside.http, "lookup", index=np.array([1]))) == [2]
        version = inside.node.catalog.served["lookup"].model.version
        assert ok(await put(inside.http, "lookup", with_weights_at(path.parent, "parts/table")))["version"] != version
        assert values(await infer(inside.http, "lookup", index=np.array([1]))) == [5]


def test_a_copy_goes_with_its_last_user_or_after_its_server_was_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = Copy(path := graphs.saved(tmp_path, graphs.LOOKUP))
    (left := first.path.parent.with_name("left")).mkdir()
    second = Copy(path).path
    assert (first.path.read_bytes(), left.exists(), second.exists()) == (path.read_bytes(), False, False)


async def test_a_restart_serves_no_other_file_under_the_old_version(tmp_path):
    async with serving_here(lookup=(path := graphs.saved(tmp_path, graphs.LOOKUP))) as inside:
        copy = next(Path(word) for word in process_of(path).cmdline() if word.endswith(".onnx"))
        original = path.read_bytes()
        for each in (copy, path):
            onnx.save(graphs.parsed(graphs.LOOKUP.replace("20", "21")), each)
        process_of(path).kill()
        assert (await infer(inside.http, "lookup", index=np.array([1]))).status_code == 503
        await eventually(lambda: inside.model("lookup").runners[0].program.is_down)
        assert (await inside.http.get("/v2/models/lookup/ready")).json()["ready"] is False
        path.write_bytes(original)
        async with asyncio.timeout(60):
            while (response := await infer(inside.http, "lookup", index=np.array([1]))).is_error:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        assert values(response) == [20]


async def test_an_input_with_a_default_may_be_sent_and_is_no_row_of_a_batch(tmp_path):
    text = "(float[n] x, float[k] gains) => (float[n] y) <float[1] gains = {1}> { g = ReduceSum(gains) y = Mul(x, g) }"
    async with serving_here(gain=Listing(str(graphs.saved(tmp_path, text)), batch=True)) as inside:
        x = np.float32([2])
        given = [{"x": x}, {"gains": np.float32([3]), "x": x}, {"x": x, "gains": np.float32([5])}, {"x": x}]
        responses, steps = await at_once(inside, "gain", given)
        assert (list(map(values, responses)), steps) == ([[2], [6], [10], [2]], 1)
        refused = await infer(inside.http, "gain", x=x, gains=np.array([3]))
        assert refused.json()["error"].endswith("takes 'x' FP32 [-1], and optionally 'gains' FP32 [-1]")


# It fills so many MiB, and holds them for as many turns as it is given.
FILLER = """(int64[1] mib, int64 turns) => (float total) <int64[1] more = {262144}, bool go = {1}> {
    count = Mul(mib, more)
    ones = ConstantOfShape<value = float[1] {1}>(count)
    least = ReduceMin<keepdims = 0>(ones)
    after = Loop(turns, go, least) <body = body (int64 i, bool on, float a) => (bool still, float b)
        { still = Identity(on) b = Identity(a) }>
    late = Cast<to = 7>(after)
    total = Gather(ones, late)
}"""


def fill(inside, model, mib, turns=1):
    return infer(inside.http, model, mib=np.array([mib]), turns=np.array(turns))


def mib_of(process):
    return process.memory_info().rss / 2**20


async def test_what_a_model_computes_with_is_limited_by_memory_and_given_back(tmp_path):
    async with serving_here(memory=2**30, filler=(path := graphs.saved(tmp_path, FILLER))) as inside:
        before = mib_of(process := process_of(path))
        refused = await fill(inside, "filler", 800)
        assert (refused.status_code, "more than the 723 MiB" in refused.text) == (413, True), refused.text
        assert values(await fill(inside, "filler", 700)) == [1]
        assert mib_of(process) < before + 20
        assert values(await fill(inside, "filler", 100)) == [1]
        await eventually(lambda: mib_of(process) < before + 20)
        assert process_of(path) == process


async def test_earlier_steps_leave_all_of_the_pool_to_a_later_one(tmp_path):
    async with serving_here(memory=2**30, filler=graphs.saved(tmp_path, FILLER)) as inside:
        for mib in (*[250] * 10, 30, 700, 5, 400, 31, 100, 20, 700):
            assert values(await fill(inside, "filler", mib)) == [1]


def test_an_error_that_had_no_memory_to_be_written_in_is_put_down_to_memory():
    cut = "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Non-zero status"
    assert reason_of(RuntimeError(cut)) == OUT_OF_MEMORY != reason_of(RuntimeError(f"{cut} code returned"))


async def test_models_share_one_pool_and_a_step_that_was_given_up_leaves_it(tmp_path):
    """The device is kept from all else, so that nothing but the end of its process can free the pool."""
    path, other = graphs.saved(tmp_path, FILLER), graphs.saved(tmp_path, FILLER + " ")
    async with serving_here(memory=2**30, one=path, other=other) as inside:
        before = mib_of(process := process_of(path))
        holding = asyncio.create_task(fill(inside, "one", 250, FOR_EVER))
        await eventually(lambda: mib_of(process) > before + 240)
        assert values(await fill(inside, "other", 100)) == [1]
        assert (await fill(inside, "other", 500)).headers["Substrate-Code"] == "overloaded"
        inside.device.gate.clear()
        holding.cancel()
        await eventually(lambda: process_of(path) not in (None, process))
        inside.device.gate.set()
        assert values(await fill(inside, "other", 500)) == [1]


async def test_an_idle_engine_ends_a_step_that_was_given_up_and_its_memory_comes_back(tmp_path, monkeypatch):
    monkeypatch.setitem(OWN_MIB, "model", 400)  # so that it borrows nothing
    async with serving_here(filler=(path := graphs.saved(tmp_path, FILLER))) as inside:
        before = mib_of(process := process_of(path))
        holding = asyncio.create_task(fill(inside, "filler", 250, FOR_EVER))
        await eventually(lambda: mib_of(process) > before + 240)
        holding.cancel()
        await eventually(lambda: mib_of(process) < before + 20 and not inside.job_count)
        assert process_of(path) == process
        assert values(await fill(inside, "filler", 1)) == [1]


def test_the_pool_gets_the_part_of_one_more_cache():
    chat = Served("chat", Listing(""), footprint=Footprint(page_bytes=2**20, least_pages=1, most_pages=10_000))
    small = Served("small", Listing(""), footprint=Footprint(page_bytes=2**20, least_pages=1, most_pages=101))
    files = [Served(name, Listing(""), footprint=BorrowingFootprint()) for name in "ab"]
    assert [*MemoryBudget(SERVER_BYTES + 1002 * 2**20).share([chat, small, *files]).values()] == [101, 451, 450, 450]


def test_a_paused_process_does_not_outlive_a_killed_server(tmp_path):
    with serving(path := graphs.saved(tmp_path, graphs.LOOKUP)) as server:
        (child := process_of(path, server.process.pid)).terminate()  # as systemd does, which it must survive
        with server.http() as http:
            assert values(infer(http, path, index=np.array([1]))) == [20]
        child.send_signal(signal.SIGSTOP)
        assert not [name for name in child.environ() if name.startswith("SUBSTRATE_")]
    assert until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def with_weights_at(folder, location):
    model = graphs.parsed(graphs.LOOKUP)
    (table := model.graph.initializer[0]).ClearField("float_data")
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value=str(location))
    folder.mkdir(exist_ok=True)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


async def test_a_file_reads_weights_in_its_own_folder_and_nowhere_else(tmp_path):
    (outside := tmp_path / "outside").write_bytes(np.float32([7, 8, 9]).tobytes())
    path = with_weights_at(folder := tmp_path / "model", "parts/../weights")
    (folder / "parts").mkdir()
    (folder / "weights").write_bytes(np.float32([1, 2, 3]).tobytes())
    async with serving_here(lookup=path) as inside:
        assert values(await infer(inside.http, "lookup", index=np.array([1]))) == [2]
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in (outside, "../outside", "parts/../../outside", "link", "up/outside"):
        blueprint = OnnxBlueprint(with_weights_at(folder, location), 1, batch=False)
        with pytest.raises(SetupError, match=f"^{path} cannot be served"):
            (model := blueprint.load(blueprint.build(), 0)).in_engine.make()
            del model


async def test_the_probabilities_of_scikit_learn_come_as_a_tensor(tmp_path):
    model = graphs.parsed(
        "(float[n, 2] x) => (float[n, 2] y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }"
    )
    scores = onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    onnx.save(model, tmp_path / "forest.onnx")
    async with serving_here(forest=tmp_path / "forest.onnx") as inside:
        assert values(await infer(inside.http, "forest", x=np.float32([[0.25, 0.75], [1, 0]]))) == [0.25, 0.75, 1, 0]


async def test_a_model_that_takes_no_made_up_input_is_still_served(tmp_path):
    text = "(float[n] x, int64[2] shape) => (float[a, b] y) <int64[2] more = {5, 9}>"
    text += "{ s = Add(shape, more) y = Reshape(x, s) }"
    async with serving_here(odd=graphs.saved(tmp_path, text)) as inside:
        assert len(values(await infer(inside.http, "odd", x=np.ones(45, np.float32), shape=np.array([0, 0])))) == 45


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "cannot be served"),
        (graphs.parsed("(bfloat16[1] x) => (bfloat16[1] y) { y = Identity(x) }").SerializeToString(), "bfloat16"),
    ],
    ids=["missing", "not ONNX", "odd type"],
)
def test_a_file_that_cannot_be_served_is_one_line(tmp_path, content, words):
    if content:
        (tmp_path / "model.onnx").write_bytes(content)
    result = run_command("serve", tmp_path / "model.onnx", "--port", 0, "--data-dir", tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert words in result.stderr


async def test_a_long_operator_that_was_given_up_ends_with_its_process_and_fails_nobody(tmp_path):
    text = "(int64[2] shape) => (float y) { x = ConstantOfShape<value = float[1] {1}>(shape) m = MatMul(x, x)"
    path = graphs.saved(tmp_path, text + " y = ReduceMax<keepdims = 0>(m) }")
    async with serving_here(square=path) as inside:
        memory = (process := process_of(path)).memory_info().rss
        call = asyncio.create_task(
            infer(inside.http, "square", {"x-request-id": "long"}, shape=np.array([16_000, 16_000]))
        )
        await eventually(lambda: process.memory_info().rss > memory + 1.05 * 4 * 16_000**2)
        call.cancel()
        assert (await inside.trace("long"))["outcome"] == "cancelled"
        assert values(await infer(inside.http, "square", shape=np.array([8, 8]))) == [8]
        assert process_of(path) != process


@pytest.mark.parametrize("is_read", [True, False])
async def test_the_input_of_a_step_that_was_given_up_is_not_kept_until_the_next(tmp_path, is_read):
    text = "(float[n] x) => (float y) { s = Constant<value = int64[2] {4000, 4000}>() a = ReduceMax<keepdims = 0>(x)"
    path = graphs.saved(tmp_path, text + " e = Expand(a, s) m = MatMul(e, e) y = ReduceMax<keepdims = 0>(m) }")
    program = OnnxProgram(OnnxFile.at(path), 1, Allowance(2**30, Pool(0)), examine=False)
    child, array = program._keeper.state[0], np.ones(2**24, np.float32)
    step, kept = program.prepare([Feed([as_tensor("x", array)])]), weakref.ref(array)
    del array
    running = asyncio.create_task(step.run())
    for is_sending in (True, False) if is_read else (True,):
        while child.is_being_sent_to != is_sending:  # noqa: ASYNC110, since it must not miss a turn of the loop
            await asyncio.sleep(0)
    step.pause()
    assert not await running and kept() is not None
    step.free()
    await eventually(lambda: kept() is None)
    assert child.crashed != is_read
    program.unload()


async def test_a_sweep_runs_nothing_and_does_not_keep_borrowed_memory_from_being_reclaimed(tmp_path):
    text = "() => (float y) { s = Constant<value = int64[2] {12000, 12000}>() r = RandomUniform<shape = [1]>()"
    path = graphs.saved(tmp_path, text + " e = Expand(r, s) m = MatMul(e, e) y = ReduceMax<keepdims = 0>(m) }")
    program = OnnxProgram(OnnxFile.at(path), 1, Allowance(0, Pool(2**31)), examine=False)
    child, sweep = program._keeper.state[0], program.prepare([SWEEP])
    assert await sweep.run() and sweep.result == [Feed([], (), SWEEP.error)]
    for step in (given_up := program.prepare([Feed()])), program.prepare([SWEEP]):
        asked, running = child.asked, asyncio.create_task(step.run())
        await eventually(lambda: child.asked > asked and child.borrowed > 2**29)  # noqa: B023
        step.pause()
        assert not await running
    given_up.free()
    await eventually(lambda: child.crashed)
    program.unload()


async def test_a_step_that_cannot_be_sent_fails_alone(tmp_path, monkeypatch):
    async with serving_here(lookup=graphs.saved(tmp_path, graphs.LOOKUP)) as inside:
        with monkeypatch.context() as patch:
            patch.delattr("substrate.backends.onnx.messages._parts")
            assert (await infer(inside.http, "lookup", index=np.array([1]))).status_code == 500
        assert values(await infer(inside.http, "lookup", index=np.array([1]))) == [20]


def test_weights_beside_a_file_are_part_of_its_version(tmp_path):
    path, digests = with_weights_at(tmp_path, "model.onnx.data"), set()
    for content in (b"one", b"other"):
        (tmp_path / "model.onnx.data").write_bytes(content)
        digests.add(digest_of(path))
    assert len(digests) == 2
