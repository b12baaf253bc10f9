"""What a user gets outside the checkout: the wheel, the SDK alone, the server, and `make` on a bare machine."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.checkpoints import RECITAL
from tests.support.servers import KEY, Server

ROOT = Path(__file__).parents[2]
SDK_NEEDS = {"anyio", "certifi", "h11", "httpcore", "httpx", "idna", "typing_extensions", "websockets"}
ADVICE = 'error: the substrate command needs cyclopts; install the project with `pip install ".[server]"`\n'
STREAM = """
import sys, substrate
client = substrate.Client(base_url=sys.argv[1], api_key=sys.argv[2])
print(*client.stream(model=sys.argv[3], input="What is the capital of France?", temperature=0, max_tokens=60), sep="|")
"""
NOBODY = 65534


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return Path(built)


@pytest.fixture(scope="module")
def sdk_alone(wheel, tmp_path_factory):
    """Runs a Python that finds the wheel, what the SDK needs, and no other package."""
    zipfile.ZipFile(wheel).extractall(site := tmp_path_factory.mktemp("site"))
    for package in map(distribution, SDK_NEEDS):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))

    def run(script, *arguments):
        command, variables = [sys.executable, "-S", "-c", script, *arguments], {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=site, env=variables, capture_output=True, text=True)

    return run


def files_of(package):
    return {str(x.relative_to(package.parent)) for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc"}


def test_the_wheel_holds_the_package_with_its_data_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == files_of(ROOT / "src" / "substrate")
    kinds = {".py", ".typed", ".c", ".h", ".in", ".sql", ".proto", ".html", ".css", ".js", ".svg", ".txt"}
    silero = {".safetensors", ""}  # the detector's weights, and their licence
    assert {Path(name).suffix for name in names} == kinds | silero


def test_the_base_install_asks_only_for_what_the_sdk_needs(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    needs = re.findall(r"^Requires-Dist: ([\w-]+)(?!.*extra ==)", metadata, re.MULTILINE)
    assert needs == ["anyio", "httpx", "websockets"]


def test_the_sdk_works_alone_and_without_the_modules_that_windows_lacks(sdk_alone, server):
    lacking = "import asyncio, sys; sys.modules.update(dict.fromkeys(['fcntl', 'grp', 'pwd', 'resource', 'termios']))"
    done = sdk_alone(lacking + STREAM, server.url, KEY, "reciter")
    assert (done.stdout.replace("|", ""), done.stderr) == (RECITAL + "\n", "")


@pytest.mark.parametrize(
    ("system", "line"),
    [("linux", ADVICE), ("darwin", "error: the substrate command runs on Linux only; the SDK runs anywhere\n")],
    ids=["linux", "darwin"],
)
def test_the_command_says_in_one_line_why_it_cannot_run(sdk_alone, system, line):
    done = sdk_alone(f"import sys; from substrate.__main__ import main; sys.platform = {system!r}; main()", "serve")
    assert (done.returncode, done.stderr) == (1, line)


@pytest.mark.parametrize(
    ("target", "scripts", "line"),
    [
        ("run", {"uname": "echo Darwin"}, "run on Linux only"),
        ("run", {}, "error: python3 is not Python 3.11 or newer"),
        ("run", {"python3": 'case "$2" in *version_info*) exit 1; esac'}, "error: python3 is not Python 3.11 or newer"),
        (
            "run",
            {"python3": 'case "$2" in *ensurepip*) exit 1; esac'},
            "error: please install what Debian calls python3-",
        ),
        ("gcc", {"apt-get": "exit 100"}, "error: please install what Debian calls gcc libc6-dev"),
        ("gcc", {"apt-get": 'echo "$@" >&2'}, "install --yes --no-install-recommends gcc libc6-dev"),
        (".venv/bin/helm", {"python3": ""}, "error: please install micromamba to fetch kubernetes-helm or put helm on"),
    ],
    ids=["macOS", "no Python", "old Python", "no venv", "apt fails", "apt", "no helm"],
)
def test_make_installs_what_a_machine_lacks_or_names_it(tmp_path, target, scripts, line):
    """The machine is a PATH that has only these scripts, so nothing is really installed."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / "programs").mkdir()
    for name in ("make", "sh", "flock"):
        (programs / name).symlink_to(shutil.which(name))
    for name, script in ({"uname": "echo Linux", "id": "echo 1000", "sudo": '"$@"'} | scripts).items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    done = subprocess.run(["make", target], cwd=tmp_path, env={"PATH": str(programs)}, capture_output=True, text=True)
    said = [each for each in done.stderr.splitlines() if not each.startswith("make: ***") and each != "update"]
    assert (len(said), line in said[0], done.returncode == 0) == (1, True, line.startswith("install"))


@pytest.mark.parametrize("system", ["debian", "ubuntu", "linuxmint\nID_LIKE='ubuntu debian'"])
def test_make_test_needs_nothing_of_conda_forge_and_on_ubuntu_no_snap(tmp_path, system):
    def plan(target):
        return subprocess.check_output(["make", "--dry-run", target], cwd=tmp_path, env={"PATH": os.defpath}, text=True)

    (tmp_path / "os-release").write_text(f"ID={system}\n")
    (tmp_path / "Makefile").write_text((ROOT / "Makefile").read_text().replace("/etc/os-release", "./os-release"))
    (tmp_path / "pyproject.toml").touch()
    quick = plan("test")
    assert ("micromamba" in quick, "kubernetes-helm" in plan("test-full")) == (False, True)
    assert ("recommends chromium" in quick, "playwright install" in quick) == (system == "debian", system != "debian")


@dataclass
class User:
    """An ordinary one, even if the tests run as root. Its home is new, and its PATH has git and no compiler."""

    home: Path

    def start(self, *command, **options):
        reaching = re.compile(r"PIP_|HF_HUB_|HF_ENDPOINT|SSL_CERT_|REQUESTS_CA_|(?i:.*_proxy$)")  # the registries
        variables = {name: value for name, value in os.environ.items() if reaching.match(name)}
        variables |= {"HOME": str(self.home), "PATH": str(self.home / "bin")}
        who = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.getuid() == 0 else {}
        return subprocess.Popen(command, cwd=self.home, env=variables, text=True, **who, **options)

    def run(self, *command, status=0):
        with self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            said = process.stdout.read()
        assert process.returncode == status, said
        return said

    def install(self, name, requirement):
        """Into a new venv. Returns its folder of programs."""
        python = sys._base_executable
        if os.getuid() == 0 and not all(each.stat().st_mode & 0o001 for each in Path(python).resolve().parents):
            python = "/usr/bin/python3"  # since the tests' own lies where only root may go
        self.run(python, "-m", "venv", name)
        self.run(self.home / name / "bin" / "pip", "install", "--no-compile", requirement)
        return self.home / name / "bin"


@pytest.fixture(scope="module")
def user(wheel):
    """It has the wheel, and what a wheel is built from, in the folder `project`."""
    with tempfile.TemporaryDirectory() as folder:  # not among pytest's, which only their owner may enter
        home = Path(folder)
        (home / "bin").mkdir()
        (home / "bin" / "git").symlink_to(shutil.which("git"))
        shutil.copytree(ROOT / "src", home / "project" / "src")
        for name in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / name, home / "project")
        shutil.copy(wheel, home)
        for path in (home, *home.rglob("*")) if os.getuid() == 0 else ():
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
        yield User(home)


@pytest.fixture(scope="module")
def sdk_from_git(user):
    git = "git", "-C", "project", "-c", "user.name=A", "-c", "user.email=a@example.com"
    for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
        user.run(*git, *words)
    return user.install("sdk", f"git+{(user.home / 'project').as_uri()}")


@pytest.mark.full
def test_a_git_url_gives_the_whole_package_and_only_the_sdks_dependencies(user, sdk_from_git):
    installed = {line.partition("==")[0] for line in user.run(sdk_from_git / "pip", "list", "--format=freeze").split()}
    assert installed - {"pip", "setuptools", "substrate-inference"} <= SDK_NEEDS
    (package,) = sdk_from_git.parent.glob("lib/*/site-packages/substrate")
    assert files_of(package) == files_of(ROOT / "src" / "substrate")
    assert user.run(sdk_from_git / "substrate", "serve", status=1) == ADVICE


@pytest.mark.full
@pytest.mark.timeout(1800)  # it downloads the server's packages and a model
def test_the_wheel_serves_a_real_model_for_an_ordinary_user_with_no_compiler(user, wheel, sdk_from_git):
    command = user.install("server", f"./{wheel.name}[server]") / "substrate"
    serve = command, "serve", "chat=HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "0"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((user.home / "log").open("w"))
        server = Server(stack.enter_context(user.start(*serve, stdout=log, stderr=log)), Path(log.name))
        stack.callback(server.process.kill)
        key, url = server.wait_for(r"Admin key: (\S+)\n")[1], server.wait_for(r"Ready at (\S+)/v1")[1]
        pieces = user.run(sdk_from_git / "python", "-c", STREAM, url, key, "chat").split("|")
        assert (len(pieces) > 3, "Paris" in "".join(pieces)) == (True, True)
        assert "chat" in user.run(command, "models", "--base-url", url)  # which finds the key by itself
        server.stop()
