"""The newest frame of a camera wins. The device is behind a gate, and each frame's width is its name."""

import asyncio
import base64
import contextlib
import threading

import pytest

from substrate.frontend import cameras
from substrate.tasks.media.pictures import Picture
from tests.support.admin import bearer, refusal
from tests.support.servers import eventually, serving_here


@contextlib.asynccontextmanager
async def watching(vit):
    """At its end, no camera may be left."""
    async with serving_here(things=vit) as inside:
        yield inside
        await eventually(lambda: not inside.node.catalog.served["things"].destination.cameras._by_model)


@pytest.fixture
def decoded(monkeypatch):
    widths, decode = [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda picture: widths.append(picture.size[0]) or decode(picture))
    return widths


def send(inside, width, camera="dock", headers=None, **fields):
    image = {"shape": [1, width, 3], "data": base64.b64encode(bytes(3 * width)).decode()}
    body = {"model": "things", "image": image, "camera": camera} | fields
    return asyncio.create_task(inside.http.post("/v1/classify", json=body, headers=headers))


async def queued(inside, *arguments, **options):
    count, call = inside.job_count, send(inside, *arguments, **options)
    await eventually(lambda: inside.job_count > count and inside.device.waiting)
    return call


async def statuses(*calls):
    return [(await call).status_code for call in calls]


async def send_two(inside, width, **options):
    """Returns the one that replaced the other, which is by then known to have come."""
    calls = {send(inside, width, **options) for _ in range(2)}
    (replaced,), (waiting,) = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert refusal(await replaced)[:2] == (409, "superseded")
    return waiting


async def test_frames_that_come_while_one_runs_are_not_decoded_and_the_newest_is_next(vit, decoded):
    async with watching(vit) as inside:
        inside.device.gate.clear()
        running, waiting = await queued(inside, 1), await send_two(inside, 2)
        for width in (3, 4):
            replaced, waiting = waiting, send(inside, width)
            assert (await inside.trace((await replaced).headers["x-request-id"]))["outcome"] == "cancelled"
        assert await statuses(send(inside, 5, image="no image")) == [400]
        assert (decoded, inside.job_count) == ([1], 1)
        inside.device.gate.set()
        assert (await statuses(running, waiting), decoded) == ([200, 200], [1, 4])


async def test_a_frame_in_the_engines_queue_is_replaced_by_its_own_camera_and_tenant_alone(vit):
    async with watching(vit) as inside:
        rival = bearer(await inside.http.post("/v1/admin/keys", json={"tenant": "rival"}))
        inside.device.gate.clear()
        others = [
            await queued(inside, 1, None),
            await queued(inside, 1, "gate"),
            await queued(inside, 1, headers=rival),
        ]
        replaced, newest = await queued(inside, 2), send(inside, 3)
        assert await statuses(replaced) == [409]
        inside.device.gate.set()
        assert await statuses(*others, newest) == [200] * 4


async def test_frames_that_come_faster_than_they_are_decoded_are_decoded_singly_and_answered(vit, monkeypatch):
    async with watching(vit) as inside:
        decoding, decode, may_end = [], Picture.decode, threading.Event()

        def slowly(picture):
            decoding.append(picture.size[0])
            may_end.wait(60)
            return decode(picture)

        monkeypatch.setattr(Picture, "decode", slowly)
        first = send(inside, 1)
        await eventually(lambda: decoding)
        newest = await send_two(inside, 2)
        assert decoding == [1]
        may_end.set()
        assert (await statuses(first, newest), decoding) == ([200, 200], [1, 2])


async def test_a_camera_that_later_requests_keep_passing_holds_its_place(vit, monkeypatch):
    """A queue that is never empty: the camera sends a frame for each step, which would always be the last in it."""
    async with watching(vit) as inside:
        monkeypatch.setattr(cameras, "_LEAST_STAY_MS", 0)
        (runner,) = inside.model("things").runners
        runner.queue.max_rows = 17  # one image
        inside.device.gate.clear()
        others, frames = [await queued(inside, 1, None) for _ in range(3)], [await queued(inside, 2)]
        for _ in range(20):
            others.append(await queued(inside, 1, None))
            frames.append(send(inside, 2))
            await asyncio.wait(frames[-2:-1], timeout=0.1)
            count = inside.job_count
            inside.device.shut_after(1)
            inside.device.gate.set()
            await eventually(lambda: not inside.device.gate.is_set())
            if any(each.done() and each.result().is_success for each in frames):
                break
        else:
            pytest.fail(f"no frame was answered, with {count} jobs waiting")
        inside.device.gate.set()
        assert (set(await statuses(*others)), await statuses(frames[0], frames[-1])) == ({200}, [409, 200])


async def test_a_waiting_frame_with_a_hopeless_budget_is_refused_and_one_that_hangs_up_leaves(vit, decoded):
    async with watching(vit) as inside:
        inside.device.gate.clear()
        running = await queued(inside, 1)
        assert refusal(await send(inside, 2, budget_ms=0.001))[:2] == (503, "budget_unmeetable")
        (await send_two(inside, 3)).cancel()
        await eventually(lambda: inside.node.request_count == 1)
        inside.device.gate.set()
        assert (await statuses(running), await statuses(send(inside, 4, budget_ms=60_000))) == ([200], [200])
        assert decoded == [1, 4]


async def test_a_frame_that_is_read_after_a_newer_one_does_not_replace_it(vit, decoded, monkeypatch):
    async with watching(vit) as inside:
        reading, may_end, read = [], threading.Event(), Picture.__post_init__

        def slowly(picture):
            read(picture)
            if picture.size[0] == 2:
                reading.append(picture)
                may_end.wait(60)

        monkeypatch.setattr(Picture, "__post_init__", slowly)
        inside.device.gate.clear()
        running, older = await queued(inside, 1), send(inside, 2)
        await eventually(lambda: reading)
        newer = await send_two(inside, 3)
        may_end.set()
        assert await statuses(older) == [409]
        inside.device.gate.set()
        assert (await statuses(running, newer), decoded) == ([200, 200], [1, 3])
