"""The configuration file."""

import dataclasses
import re
from pathlib import Path

import pytest

from substrate.cli.serve import Flags
from substrate.core.errors import SetupError
from substrate.registry.listing import Listing
from substrate.server.config import Options
from substrate.server.settings import settle
from tests.support.adapters import make_adapter
from tests.support.admin import complete, rows, scores
from tests.support.servers import KEY, run_command, serving

CLEAN = """port = 9000
memory = "8GiB"
image_hosts = ["cameras.example.com"]

[models.chat]
source = "acme/chat"
idle = "15m"
"""


def settings_of(folder, text, *arguments, **flags):
    (path := folder / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return settle(arguments, Options(**flags), path)


def test_a_file_declares_a_model_its_adapter_and_an_upstream(tiny, server, tmp_path):
    make_adapter(tmp_path / "adapters" / "night", tiny)
    (tmp_path / "site.toml").write_text(f"""
        node = "dock-3"
        [models."night.v2"]
        source = "adapters/night"
        base = "chat"
        [models.chat]
        source = "{tiny}"
        pinned = true
        [models.far]
        source = "{server.url}"
        upstream_model = "tiny"
        upstream_key = "{KEY}"
    """)
    with serving("--config", tmp_path / "site.toml") as site, site.http() as http:
        assert scores(complete(http, "far")) == scores(complete(http, "chat")) != scores(complete(http, "night.v2"))
        chat = rows(http.get("/v1/admin/models"))["chat"]
        assert (chat["pinned"], chat["nodes"]) == (True, ["dock-3"])


def test_the_command_line_wins(tmp_path):
    settings = settings_of(tmp_path, 'data_dir = "data"\n' + CLEAN, "chat=acme/other", port=0)
    assert (settings.port, settings.memory, settings.data_dir) == (0, 2**33, tmp_path / "data")
    assert settings.models == {"chat": Listing("acme/other", pinned=True)}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("image_hosts", "image-hosts").replace("9000", '"9000"').replace("8GiB", "8 gib"),
        CLEAN.replace('["cameras.example.com"]', '"cameras.example.com"').replace('"8GiB"', str(2**33)),
    ],
)
def test_a_file_as_people_type_it_says_the_same(tmp_path, text):
    assert settings_of(tmp_path, text) == settings_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("port", "prot", "prot: there is no such key; did you mean port?"),
        ("9000", "90000", "port: it takes 1 to 65535"),
        ("9000", "true", "port: it takes a whole number, and not true"),
        ("9000", '"90a"', 'port: it takes a whole number, and not "90a"'),
        ("9000", "9,000", "in port; a number is digits alone"),
        ("9000", "", "in port; it needs a value"),
        ("9000", "9000 ; the usual", "in port; a comment starts with #"),
        ("port", "// the usual\nport", "line 1, column 1); a comment starts with #"),
        ("port", "```toml\nport", "line 1, column 1); take away the ```"),
        ("\n", "\r", "save it with Unix's or Windows' line ends"),
        ("port", "[server]\nport", "server: there is no such key; the server's own keys go at the top"),
        ("9000", '9000\nspeculation = "off"', 'speculation: it takes true or false, and not "off"'),
        ("9000", "9000\nspeculation = False", "in speculation; write true or false, in lower case"),
        ("9000", "9000\nnode = 7", "node: it takes text in quotes"),
        ("9000", "9000\ntrace_size = 500", "trace_size: this is 500 bytes; give it a unit"),
        ("9000", "9000\ndata_dir = 'C:\\data'", "data_dir: it takes a path on this machine"),
        ("9000", '9000\ndata_dir = "data\\new"', "data_dir: it takes a path on this machine"),
        ("9000", '9000\ndata_dir = "$HOME/data"', "data_dir: '$HOME/data' has a variable"),
        ("9000", '9000\ndata_dir = "/srv/${USER}/data"', "data_dir: '/srv/${USER}/data' has a variable"),
        ("9000", '9000\ntls_cert = "~no-such-user/a"', "tls_cert: '~no-such-user/a' has a variable, or"),
        ('["cameras.example.com"]', '"a", "b"', "in image_hosts; several values go in [brackets]"),
        ("image_hosts", "image_host", "did you mean image_hosts?"),
        ("[models.chat]", "[models]", "models.source: this goes in a model's own table"),
        ("[models.chat]", "[models.acme/chat]", '[models."acme/chat"] if its name has other signs'),
        ("[models.chat]", '[models."chat "]', "with no space at either end"),
        ("[models.chat]", "[models.chat]\n[models.chat]", "twice (at line 6"),
        pytest.param("port", "a." * 10**6 + "port", "nested too deeply", id="dotted"),
        ('"8GiB"', "8", "memory: this is 8 bytes; give it a unit"),
        ('"8GiB"', "8GiB", "in memory; text goes in straight quotes"),
        ('"acme/chat"', "“acme/chat”", "in source; text goes in straight quotes"),
        ('"acme/chat"', '"C:\\Users"', "in source; text with a \\ goes in 'single quotes'"),
        ("9000", "9000\nport = 1", "in port; it is given twice"),
        ("9000", '9000\ndata_dir = ""', "data_dir: it takes a path"),
        ("port = ", "port =\xa0", "has a no-break space"),
        ("cameras.", "https://cameras.", "image_hosts: it takes a host"),
        ('"15m"', '"soon"', "models.chat.idle: "),
        ('"15m"', '"soon"\npinned = true', "models.chat.idle: "),
        ('"15m"', "nan", "models.chat.idle: "),
        ('idle = "15m"', 'weights = "int3"', "models.chat.weights: it takes "),
        ('idle = "15m"', "threads = 2", "models.chat.threads: there is no such key; the server's own keys go at"),
        ('idle = "15m"', 'upstream_key = "k"', "models.chat.upstream_key: a source that is no URL takes no"),
        ('source = "acme/chat"', "", "models.chat.source: it is missing"),
        ("[models.chat]", "[models.chat-3.1]", 'goes in quotes, as in [models."chat-3.1"]'),
        ("[models.chat]", "[[models]]", "models: write each model as a table"),
        ("[models.chat]", "[model.chat]", "did you mean models?"),
        ("9000", "[" * 5000, "nested too deeply"),
        pytest.param("9000", "9000" + " " * 2**22, "larger than 4 MiB", id="large"),
    ],
    ids=lambda text: text[:20],
)
def test_an_error_names_the_file_and_the_key(tmp_path, old, new, words):
    with pytest.raises(SetupError, match=f"site.toml.*{re.escape(words)}"):
        settings_of(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(("encoding", "words"), [("utf-16", r"not UTF-8 text"), ("cp1252", "at line 8")])
def test_a_file_in_another_encoding_is_refused_by_that_cause(tmp_path, encoding, words):
    with pytest.raises(SetupError, match=words):
        settings_of(tmp_path, f"{CLEAN}# café".encode(encoding))


def test_an_empty_file_says_nothing_and_a_folder_is_no_file(tmp_path):
    assert settings_of(tmp_path, "") == settle([], Options(), None)
    with pytest.raises(SetupError, match="Is a directory"):
        settle([], Options(), tmp_path)


def test_a_path_counts_from_where_it_was_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert settings_of(tmp_path, 'data_dir = "~/data"').data_dir == Path("/home/ada/data")
    assert settings_of(tmp_path, 'data_dir = "data"', data_dir="mine").data_dir == Path("mine")


def test_every_flag_is_a_key_and_a_list_may_have_commas(tmp_path):
    assert [field.name for field in dataclasses.fields(Flags)] == list(Options.__struct_fields__)
    assert settings_of(tmp_path, 'image_hosts = "a, b:81"').image_hosts == ("a", "b:81")
    assert settings_of(tmp_path, "speculation = false").speculates is False
    assert settings_of(tmp_path, "speculation = false", speculation=True).speculates is True


@pytest.mark.parametrize(("line", "key"), [('source = "./gone"', "source"), ('source = "."\nbase = "nope"', "base")])
def test_a_model_that_does_not_load_is_named_by_its_key(tmp_path, line, key):
    (tmp_path / "site.toml").write_text(f"[models.chat]\n{line}")
    result = run_command("serve", "--config", tmp_path / "site.toml", "--port", "0", "--data-dir", tmp_path)
    assert f"site.toml: models.chat.{key}: " in result.stderr


@pytest.mark.parametrize(
    "line", ["upstream_key = sk-secret", 'upstream_key: "sk-secret=="', 'upstream_key = ["sk-secret"]']
)
def test_an_error_does_not_show_a_secret(tmp_path, line):
    with pytest.raises(SetupError, match=r"(in |chat\.)upstream_key") as caught:
        settings_of(tmp_path, f"{CLEAN}{line}\n")
    assert "sk-secret" not in str(caught.value)
