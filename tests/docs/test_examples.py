"""Follows each page's examples as a reader would. Fixtures set up what a page takes as given."""

import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from substrate.cli import make_app
from tests.docs.pages import PAGES, ROOT, examples_of
from tests.docs.reader import Reader
from tests.support import graphs
from tests.support.adapters import make_adapter
from tests.support.admin import complete, ok
from tests.support.destinations import Hook, Mosquitto
from tests.support.gguf_files import write_gguf
from tests.support.grids import grid_of
from tests.support.media import READINGS, label, samples_of
from tests.support.policies import OBSERVATION
from tests.support.servers import KEY
from tests.support.voices import REAL_VOICE, make_voice

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
NOT_FOLLOWED = {
    "docs/deploy.md": "they change the machine, or need Docker or a cluster; tests/deploy runs what can be run",
    "docs/gpu.md": "they need a GPU",
    "docs/performance.md": "they are benchmarks",
    "docs/migrating.md": "they only set variables; tests/frameworks runs the clients",
    "docs/guides/contributors.md": "they run these tests",
    "docs/guides/extending.md": "test_extending.py runs them",
    "docs/guides/new-work.md": "test_new_work.py runs them",
}
HEAVY = {"docs/vision.md", "docs/api.md", "docs/embeddings.md"}  # conversions, grpcurl, and the frameworks
HEAVY |= {"docs/serving.md", "docs/models.md", "docs/robots.md", "docs/sdk.md"}  # many loads
PRINTS = {
    "README.md": ["error: ", "budget", "No time."],
    "docs/guides/callers.md": ['"id":"embed"', "No story: ", "budget_unmeetable but possible in"],
    "docs/guides/operators.md": ["office"],
    "docs/chat.md": ["line=3 severity="],
    "docs/embeddings.md": [
        "The best is: The forklift is rated",
        "NEGATIVE",
        "PER Zoë",
        "LangChain found",
        "LlamaIndex found",
    ],
    "docs/monitoring.md": ["req_0123"],
    "docs/robots.md": ['"wrist"', "50 actions in"],
    "docs/speech.md": ["young man", "bytes to play"],
}


@pytest.fixture
def reader(tmp_path, monkeypatch, tiny, bert):
    """Its models are tiny ones, unless a page asks for `real` ones."""
    with Reader(tmp_path, monkeypatch) as reader:
        reader.stand_ins |= {LARGE: tiny, SMALL: tiny, EMBED: bert, "0.0.0.0": "127.0.0.1", "10s": "1s"}
        yield reader


@pytest.fixture
def real(reader):
    del reader.stand_ins[SMALL], reader.stand_ins[EMBED]
    reader.stand_ins[LARGE] = SMALL
    return reader


@pytest.fixture
def running(reader):
    """As after `make run`."""
    reader.serve(f"chat={reader.stand_ins[LARGE]}", f"embed={reader.stand_ins.get(EMBED, EMBED)}")
    return reader


@pytest.fixture
def running_real(real, request):
    return request.getfixturevalue("running")


@pytest.fixture
def with_recording(reader):
    (reader.folder / "speech.wav").symlink_to(READINGS[1])


@pytest.fixture
def with_voice(reader):
    reader.stand_ins[REAL_VOICE] = make_voice(reader.folder / "voice")


@pytest.fixture
def with_sdk_inputs(reader, tiny, idefics, whisper, voice):
    reader.serve(f"chat={tiny}", f"see={idefics}", f"speech={whisper}", f"voice={voice}")
    reader.names |= {"microphone": [samples_of(READINGS[1])], "play": len, "beep": bytes(2)}
    reader.stand_ins['base_url=["https://hall.example.com", "https://cloud.example.com"]'] = (
        f"base_url={[reader.server.url] * 2}"
    )
    reader.names |= {"frame": np.asarray(label()), "samples": samples_of(READINGS[1])}
    reader.names |= {"prompt": "Name a river.", "local_model": lambda: "the Nile"}


@pytest.fixture
def with_gguf(reader, tiny):
    file = write_gguf(reader.folder / "tiny.gguf", tiny)
    names = "bartowski/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M", "~/models/smollm2-Q8_0.gguf"
    reader.stand_ins |= dict.fromkeys(names, file) | {"HuggingFaceTB/SmolLM2-1.7B-Instruct": tiny}


@pytest.fixture
def with_manual(reader):
    prose = (ROOT / "tests/data/prose.txt").read_text()
    (reader.folder / "manual.txt").write_text(f"{prose * 3}\n\nThe forklift is rated for 2,500 kg.")


@pytest.fixture
def with_photo(reader, idefics):
    from tests.support.vision import photograph

    reader.stand_ins["HuggingFaceTB/SmolVLM-256M-Instruct"] = idefics
    photograph("coffee.png").save("photo.jpg")


@pytest.fixture
def with_robot(reader, policy):
    (reader.folder / "my-policy").symlink_to(policy)
    ticks = iter(range(5))
    reader.names["robot"] = SimpleNamespace(
        is_on=lambda: next(ticks, None) is not None,
        joints=lambda: OBSERVATION["state"],
        frames=lambda: OBSERVATION["images"],
        hold=lambda: OBSERVATION["state"],
        move=print,
    )


@pytest.fixture
def with_network(reader):
    text = "(float[n, 3, 224, 224] image) => (float[n, 3, 1, 1] logits) { logits = GlobalAveragePool(image) }"
    graphs.saved(reader.folder, text).rename("inspect.onnx")


@pytest.fixture
def with_adapters(reader, tiny):
    for place in ("night-shift", "their-lora"):
        make_adapter(reader.folder / place, tiny)


@pytest.fixture
def with_key(running):
    def first_key():
        with running.server.http() as http:
            return ok(http.get("/v1/admin/keys", params={"tenant": "robots"}))["data"][0]["id"]

    running.stand_ins["key_0123"] = first_key


@pytest.fixture
def with_trace(running):
    with running.server.http() as http:
        running.server.trace(complete(http, "chat", {"x-request-id": "req_0123"}))


@pytest.fixture
def with_upstream(reader, server):
    reader.own_addresses.add(address := server.url.removeprefix("http://"))
    reader.stand_ins |= {"10.0.0.7:8000": address, "meta-llama/Llama-3.3-70B-Instruct": "tiny"}
    reader.stand_ins |= {"KEY=...": f"KEY={KEY}"}


@pytest.fixture
def with_destinations(running):
    hook, broker = Hook().start(), Mosquitto(running.folder).start()
    running.callback(hook.close)
    running.callback(broker.close)
    running.own_addresses |= {f"127.0.0.1:{hook.port}", f"127.0.0.1:{broker.port}"}
    running.stand_ins |= {"https://mes.example.com/results": hook.url, "10.0.0.5": f"127.0.0.1:{broker.port}"}
    running.stand_ins["substrate routes add mes"] = "substrate keys add line1; substrate routes add mes"


@pytest.fixture
def with_cloud(reader):
    nats = reader.enter_context(grid_of(cloud=["--region", "cloud"])).nats
    reader.own_addresses.add(address := nats.url.removeprefix("nats://"))
    reader.stand_ins["10.0.0.5:4222"] = address


@pytest.fixture
def with_certificates(reader, monkeypatch):
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=server"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.pem"
    subprocess.run(command.split(), check=True)
    (reader.folder / "fleet-ca.pem").symlink_to("server.pem")
    for name in ("SUBSTRATE_CA_FILE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, "server.pem")


GIVEN = {
    "README.md": [real],
    "docs/guides/callers.md": [running_real],
    "docs/guides/operators.md": [],
    "docs/bridge.md": [with_destinations],
    "docs/chat.md": [running_real],
    "docs/embeddings.md": [with_manual],
    "docs/grid.md": [with_cloud],
    "docs/models.md": [with_gguf],
    "docs/monitoring.md": [with_trace],
    "docs/onnx.md": [with_network],
    "docs/operation.md": [],
    "docs/robots.md": [with_robot],
    "docs/sdk.md": [with_sdk_inputs],
    "docs/security.md": [with_certificates],
    "docs/serving.md": [with_adapters, with_upstream],
    "docs/speech.md": [with_recording, with_voice],
    "docs/tenants.md": [with_adapters, with_key],
    "docs/vision.md": [with_photo],
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.full] * (page in HEAVY))
        for page in PAGES
        if examples_of(page) and page not in NOT_FOLLOWED
    ],
)
def test_a_reader_can_follow_the_page(page, reader, request, capfd):
    for given in GIVEN.get(page, [running]):
        request.getfixturevalue(given.__name__)
    for example in examples_of(page):
        if example.runs:
            reader.follow(example)
    printed = "".join(capfd.readouterr())
    assert [words for words in PRINTS.get(page, []) if words not in printed] == [], printed


def test_the_commands_that_no_reader_follows_are_at_least_understood():
    scripts = [x.code for page in PAGES for x in examples_of(page) if page in NOT_FOLLOWED or not x.runs]
    lines = [line.removeprefix(".venv/bin/") for script in scripts for line in script.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("substrate ")]
    assert commands
    for command in commands:
        make_app().parse_args(command, exit_on_error=False)
