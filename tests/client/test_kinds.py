"""embed, rerank, transcribe and images, through both clients."""

import io
import socket

import grpc
import numpy as np
import pytest

from substrate import AsyncClient, Client, RequestError
from substrate.client.media import image_url
from substrate.tasks.media.pictures import Picture
from tests.support.media import bursts, recorded, saved, speckles
from tests.support.rpc import OURS, connected
from tests.support.servers import KEY

SAMPLES = bursts(2)


@pytest.fixture
def client(floor):
    with Client(api_key=KEY, base_url=floor.url) as client:
        yield client


def test_one_text_gives_one_vector_and_a_list_a_list(client, floor_http):
    expected = floor_http.post("/v1/embeddings", json={"model": "embed", "input": "a"}).json()["data"][0]["embedding"]
    assert client.embed("embed", "a") == expected
    assert client.embed("embed", iter(["x" * 999, "a"]), truncate=True)[1] == expected


def test_the_options_of_embed_and_rerank_reach_the_model_as_they_do_over_grpc(client, floor):
    short = client.embed("embed", "a", dimensions=8)
    with connected(floor) as channel:
        assert channel.call(OURS, "Embed", model="embed", input=["a"], dimensions=8).embeddings[0].values == short
        with pytest.raises(grpc.RpcError, match="prompt"):
            channel.call(OURS, "Embed", model="embed", input=["a"], prompt_name="absent")
        with pytest.raises(grpc.RpcError, match="instruction"):
            channel.call(OURS, "Rerank", model="rerank", query="a", documents=["b"], instruction="c")
    assert len(short) == 8
    with pytest.raises(RequestError, match="prompt"):
        client.embed("embed", "a", prompt_name="absent")
    with pytest.raises(RequestError, match="instruction"):
        client.rerank("rerank", "a", ["b"], instruction="c")


def test_rerank_gives_indices_and_scores(client, floor_http):
    body = {"model": "rerank", "query": "why", "documents": ["a", "bb", "ccc"], "top_n": 2}
    assert [each._asdict() for each in client.rerank(**body)] == floor_http.post("/v1/rerank", json=body).json()[
        "results"
    ]


def test_audio_may_be_a_path_bytes_a_file_or_an_array(client, tmp_path):
    (path := tmp_path / "speech.wav").write_bytes(file := recorded(SAMPLES))
    expected = client.transcribe("speech", file)
    floats = SAMPLES / 32768
    for audio in (path, str(path), io.BytesIO(file), SAMPLES, floats, floats.astype("f"), np.array([SAMPLES] * 2).T):
        assert client.transcribe("speech", audio, sample_rate=16000) == expected
    assert client.transcribe("speech", file, prompt="é\r\n--", language="de", translate=True) != expected


def test_an_image_may_be_a_path_bytes_or_an_array(client, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(file := saved(speckles()))
    options = {"temperature": 1, "seed": 0, "max_tokens": 30}
    expected = client.generate("see", "a", images=[file], **options)
    for images in (path, [str(path)], np.asarray(speckles())):
        assert "".join(client.stream("see", [{"role": "user", "content": "a"}], images=images, **options)) == expected
    assert client.generate("see", "a", images=file, detail="low", **options) != expected


def test_an_array_arrives_pixel_for_pixel():
    pixels = np.asarray(speckles())
    for array, expected in [
        (pixels[::2, :, ::-1], pixels[::2, :, ::-1]),
        (pixels[..., 0], pixels[..., [0, 0, 0]]),
        (np.asarray(speckles().convert("RGBA")), pixels),
    ]:
        np.testing.assert_array_equal(Picture(image_url(array, "images"), "image", "images").decode(), expected)


def test_a_callers_mistake_raises_in_spite_of_a_fallback(client, tmp_path):
    for call, words in [
        (lambda **how: client.transcribe("speech", SAMPLES, **how), "sample_rate"),
        (lambda **how: client.transcribe("speech", np.zeros((2, 999)), sample_rate=8000, **how), "channels"),
        (lambda **how: client.transcribe("speech", tmp_path / "absent.wav", **how), "absent.wav"),
        (lambda **how: client.generate("see", "a", images=np.zeros((9, 9, 3)), **how), "uint8"),
        (lambda **how: client.embed("chat", "a", **how), "/v1/chat/completions"),
    ]:
        with pytest.raises(RequestError, match=words):
            call(budget_ms=60_000, fallback=pytest.fail)


async def test_the_async_client_agrees_and_each_kind_falls_back(floor, client):
    calls = {"embed": ("embed", "a"), "rerank": ("rerank", "a", ["b"]), "transcribe": ("speech", recorded(SAMPLES))}
    async with AsyncClient(api_key=KEY, base_url=floor.url) as other:
        for name, arguments in calls.items():
            assert await getattr(other, name)(*arguments) == getattr(client, name)(*arguments)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        settings = {"api_key": KEY, "base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        async with AsyncClient(**settings) as other:
            for name, arguments in calls.items():
                assert await getattr(other, name)(*arguments, budget_ms=50, fallback=lambda: 7) == 7
