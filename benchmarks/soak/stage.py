"""The Grid that is soaked: NATS, three nodes that compute, and a front end that passes every request on."""

import contextlib
import json
import re
from dataclasses import dataclass

import psutil
import transformers

from benchmarks.soak.disk import Disk, disk_at
from tests.support import graphs
from tests.support.admin import new_key, ok
from tests.support.checkpoints import make_checkpoint
from tests.support.encoders import make_bert, make_idefics, make_whisper
from tests.support.families import save_family
from tests.support.gguf_files import write_gguf
from tests.support.grids import Grid, free_ports, grid_of
from tests.support.kinds import WORDS
from tests.support.policies import make_tiny_policy
from tests.support.servers import family_of, named
from tests.support.vision_models import make_depth, make_detector, make_vit
from tests.support.voices import make_voice

HOLDERS = STEADY, FILLED, KILLED = "steady", "filled", "killed"  # by what happens to each; `filled` loses children too
NODES = *HOLDERS, (FRONT := "front")
PATIENCE_S = 300  # past which a wait is a hang, however busy the machine
REAL = {
    "real-chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "real-embed": "sentence-transformers/all-MiniLM-L6-v2",
    "real-detect": "facebook/detr-resnet-50",
    "segment": "facebook/sam2.1-hiera-tiny",
}
# The steady node has all that these two share with it, so a leak in any kind of work has the whole soak to show in.
_HELD = {
    FILLED: ("chat", "hybrid", "embed", "classify", "tag", "label", "see", "depth", "words"),
    KILLED: ("chat", "hybrid", "gguf", "rerank", "label", "speech", "voice", "see", "arm", "detect"),
}
_HELD = {
    STEADY: (*_HELD[FILLED], *_HELD[KILLED], "real-chat", "real-detect"),
    FILLED: (*_HELD[FILLED], "counter", "real-embed", "segment"),
    KILLED: (*_HELD[KILLED], "real-chat", "real-embed"),
}
# By a part of a process's command line.
_ROLES = {
    "substrate serve": "front end",
    "substrate.server.engine": "engine",
    "substrate.ipc.workers": "worker",
    "substrate.backends.onnx.host": "ONNX child",
    "espeak_host.py": "espeak-ng",
    "checker.py": "schema checker",
}


@dataclass
class Stage:
    grid: Grid
    disk: Disk  # the filled node's
    sources: dict  # by model
    versions: dict  # of each model that is swapped: its two sources
    logs: list  # each start's node and file
    lerobot_address: str  # at the front node
    lerobot_key: dict

    def restart(self, node):
        self.grid.restart(node)
        self.logs.append((node, self.grid.servers[node].log))

    def models_of(self, node):
        return {*(x for x in _HELD[node] if x in self.sources), *self.versions} if node in HOLDERS else set()

    def metrics(self, node):
        """By name, with its labels."""
        lines = re.findall(r"^substrate_(\S+) (\S+)$", self.grid[node].get("/metrics").text, re.MULTILINE)
        return {name: int(float(value)) for name, value in lines}

    def processes(self, node):
        """Each with its role. A zombie has no command line, so it is a stray too."""
        found = {}
        for process in family_of(self.grid.servers[node]):
            with contextlib.suppress(psutil.NoSuchProcess):
                line = " ".join(process.cmdline()) if is_running(process) else ""
                found[process] = next((role for part, role in _ROLES.items() if part in line), "stray")
        return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def staged(with_real_models):
    with grid_of() as grid, disk_at(grid.folder / FILLED) as disk:
        (folder := grid.folder / "sources").mkdir()
        sources = _seeded(folder) | (REAL if with_real_models else {})
        grid.start_all(**{node: named({x: sources[x] for x in held if x in sources}) for node, held in _HELD.items()})
        address, key = f"tcp/127.0.0.1:{free_ports(1)[0]}", ok(new_key(grid[STEADY], "robots"))
        grid.start(FRONT, "--device", "none", "--config", _lerobot_config(folder, address), ARM_KEY=key["key"])
        grid.wait_for_health()
        versions = {
            "swapped-chat": [make_checkpoint(folder / f"version-{seed}", seed) for seed in (1, 2)],
            "swapped-tensors": [graphs.saved(folder, graphs.AFFINE.replace("{1, 2,", f"{{{x}, 2,")) for x in (5, 7)],
        }
        yield Stage(grid, disk, sources, versions, [(node, grid.servers[node].log) for node in NODES], address, key)


def _seeded(folder):
    transformers.logging.disable_progress_bar()
    return {
        "chat": make_checkpoint(folder / "chat"),
        "gguf": write_gguf(folder / "chat.gguf", folder / "chat"),
        "hybrid": save_family(folder / "hybrid", "qwen3_5"),
        "embed": make_bert(folder / "embed"),
        "rerank": make_bert(folder / "rerank", "BertForSequenceClassification"),
        "classify": make_bert(folder / "classify", "BertForSequenceClassification", num_labels=3),
        "tag": make_bert(folder / "tag", "BertForTokenClassification", num_labels=3),
        "label": make_vit(folder / "label"),
        "detect": make_detector(folder / "detect"),
        "depth": make_depth(folder / "depth"),
        "speech": make_whisper(folder / "speech"),
        "voice": make_voice(folder / "voice", id_samples=64),
        "see": make_idefics(folder / "see"),
        "arm": make_tiny_policy(folder / "arm"),
        "words": graphs.saved(folder, WORDS),
        "counter": graphs.saved(folder, graphs.COUNTER),
    }


def _lerobot_config(folder, address):
    table = {"model": "arm", "api_key_env": "ARM_KEY", "listen": address, "budget_ms": 1000 * PATIENCE_S / 2}
    table |= {"semantics": "degrees", "action_names": list("abcdef")}
    table |= {"camera_shapes.top": [24, 32], "camera_shapes.wrist": [24, 32]}
    lines = (f"{name} = {json.dumps(value)}" for name, value in table.items())
    (path := folder / "front.toml").write_text("\n".join(["[lerobot.cell]", *lines]))
    return path
