"""A reader who types a page's examples in their order, in one folder and one shell."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.docs.pages import ROOT
from tests.support.servers import KEY, serving

# These lines would hold the terminal, so they get another.
_SERVE = re.compile(r"^(make run|(?:\.venv/bin/)?substrate serve (?:.*\\\n)*.*).*\n", re.MULTILINE)
_INSTALL = re.compile(r"^(pip install|python3 -m venv) .*\n", re.MULTILINE)  # tests/release tries these
# No test depends on speed, so a budget that is meant to be kept becomes 1,000 times as long.
_KEPT_BUDGET = re.compile(r"(budget[-_]ms\W+)([3-9]\d\d|\d{4})\b", re.IGNORECASE)
_SHELL = 'set -aeo pipefail; trap "env -0 > .environment" EXIT; curl() { command curl -sS --fail-with-body "$@"; }\n'
_OWN_PLACES = "/dev/null", tempfile.gettempdir()
_OWN_ENVIRONMENTS = {
    "tritonclient": "triton",
    "openpi_client": "openpi",
    "from langchain": "frameworks",
    "from llama_index": "frameworks",
}


class Reader(contextlib.ExitStack):
    """`stand_ins` has what to put for the page's own words, and `names` what its Python takes as given."""

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.server, self.stand_ins, self.names = folder, None, {"sk-...": KEY, ".venv/bin/": ""}, {}
        self.own_addresses = set()
        self._patch, self._serving = monkeypatch, self.enter_context(contextlib.ExitStack())
        monkeypatch.chdir(folder)
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        monkeypatch.setenv("SUBSTRATE_ADMIN_KEY", KEY)
        monkeypatch.setenv("KEY", KEY)

    def serve(self, *arguments):
        self._serving.close()
        self.server = self._serving.enter_context(serving(*arguments))
        http, grpc = self.server.url.partition("://")[2], self.server.grpc_address
        self.stand_ins |= {"127.0.0.1:8000": http, "127.0.0.1:8001": grpc}
        self.own_addresses |= {http, grpc}
        self._patch.setenv("SUBSTRATE_BASE_URL", self.server.url)

    def follow(self, example):
        {"sh": self._type, "python": self._execute, "toml": self._save}[example.language](example.code)

    def _type(self, code):
        for place, part in enumerate(_SERVE.split(_INSTALL.sub("", code))):
            if place % 2:
                line = self._line_of_make_run() if part == "make run" else part
                self.serve(*shlex.split(self._adapted(line).replace("\\\n", ""), comments=True)[2:])
            elif part.strip():
                self._run_in_shell(self._adapted(part), is_refused="# refused" in part)

    def _run_in_shell(self, script, is_refused):
        ended = subprocess.run(["bash", "-c", _SHELL + script], stdin=subprocess.DEVNULL)
        assert bool(ended.returncode) == is_refused, script
        for line in (self.folder / ".environment").read_text().split("\0")[:-1]:
            self._patch.setenv(*line.split("=", 1))

    def _execute(self, code):
        code = self._adapted(code)
        if own := [name for package, name in _OWN_ENVIRONMENTS.items() if package in code]:
            (script := self.folder / "example.py").write_text(code)
            subprocess.run(
                [ROOT / ".venv" / own[0] / "bin/python", ROOT / "tests/frameworks/on_loopback.py", script], check=True
            )
        else:
            exec(code, self.names)

    def _save(self, code):
        (self.folder / code.partition("\n")[0].removeprefix("# ")).write_text(self._adapted(code))

    def _adapted(self, code):
        for words, stand_in in self.stand_ins.items():
            if words in code:
                code = code.replace(words, str(stand_in() if callable(stand_in) else stand_in))
        strangers = set(re.findall(r"://(?:[^/@\s]*@)?([\w.:-]+)", code)) - self.own_addresses
        assert not strangers, "an example may call only what its test has started"
        outside = re.findall(r"(?:--[\w-]+[ =]|> ?)(/[^\s]+)", code)
        assert not [path for path in outside if not path.startswith(_OWN_PLACES)], "nor write outside its folders"
        return _KEPT_BUDGET.sub(r"\g<1>\g<2>000", code)

    def _line_of_make_run(self):
        config = re.search(r"substrate serve .*--config (\S+)\) --show-key", (ROOT / "Makefile").read_text())[1]
        Path("make-run.toml").write_text(self._adapted((ROOT / config).read_text()))
        return "substrate serve --config make-run.toml --show-key"
