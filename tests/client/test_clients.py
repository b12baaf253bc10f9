import socket
import subprocess
import sys

import pytest

from substrate import AsyncClient, Client, RequestError, SubstrateError, UnavailableError
from tests.support.checkpoints import RECITAL
from tests.support.servers import KEY


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_the_client_streams_and_generates(server, suffix):
    with Client(api_key=KEY, base_url=server.url + suffix) as client:
        assert list(client.stream(model="reciter", input="Hello", temperature=0)) == list(RECITAL)
        assert client.generate("reciter", [{"role": "user", "content": "a"}], temperature=0, stop="🙂") == "Hi "


async def test_the_async_client_does_too_with_settings_from_the_environment(server, dead_url, monkeypatch):
    monkeypatch.setenv("SUBSTRATE_BASE_URL", f"{dead_url}, {server.url}")
    monkeypatch.setenv("SUBSTRATE_API_KEY", KEY)
    async with AsyncClient() as client:
        assert [piece async for piece in client.stream(model="reciter", input="a", temperature=0)] == list(RECITAL)
        assert await client.generate(model="reciter", input="a", temperature=0, max_tokens=2) == "Hi"
        with pytest.raises(RequestError, match="no model 'other'"):
            await anext(client.stream("other", "a"))


def test_the_next_address_is_tried_when_one_cannot_be_reached(server, dead_url):
    assert Client(api_key=KEY, base_url=[dead_url, server.url]).generate("reciter", "a", temperature=0) == RECITAL
    with pytest.raises(UnavailableError, match=f"cannot reach {dead_url}"):
        Client(api_key=KEY, base_url=dead_url).generate("reciter", "a")


def test_a_callers_mistakes_raise_with_their_cause(server):
    with pytest.raises(RequestError) as caught:
        Client(api_key="wrong", base_url=server.url).generate("reciter", "a")
    assert (caught.value.status, caught.value.code) == (401, "invalid_api_key")
    with pytest.raises(RequestError, match="SUBSTRATE_API_KEY"):
        Client()
    with pytest.raises(RequestError, match="not an address"):
        Client(api_key=KEY, base_url="localhost:8000")
    with pytest.raises(TypeError, match="max_token"):
        Client(api_key=KEY, base_url=server.url).generate("reciter", "a", max_token=1)


def test_the_sdk_works_without_the_servers_packages_and_the_command_says_what_it_lacks():
    hide = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'aiohttp', 'msgspec', 'cyclopts', 'uvloop']))"
    script = f"{hide}; import substrate.__main__; substrate.Client(api_key='k'); substrate.__main__.main()"
    (line,) = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert 'pip install ".[server]"' in line


def test_half_a_json_answer_is_never_returned(server):
    asked = {"model": "tiny", "input": "a", "max_tokens": 5}
    asked["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 99}}}
    with Client(api_key=KEY, base_url=server.url) as client:
        assert client.generate(**asked, fallback=lambda: "{}") == "{}"
        for call in (client.generate, client.stream):
            with pytest.raises(SubstrateError, match="before its JSON was whole"):
                list(call(**asked))
