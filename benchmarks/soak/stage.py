"""The Grid that is soaked: NATS and three nodes. Each lacks some models, so that many requests make a hop."""

import contextlib
import re
from dataclasses import dataclass

import transformers

from benchmarks.soak.disk import disk_at
from tests.support import graphs
from tests.support.checkpoints import make_checkpoint
from tests.support.encoders import make_bert, make_idefics, make_whisper
from tests.support.grids import Grid, grid_of
from tests.support.kinds import WORDS
from tests.support.policies import make_tiny_policy
from tests.support.servers import named

NODES = STEADY, FILLED, KILLED = "steady", "filled", "killed"  # by what happens to each
REAL = {
    "real-chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "real-embed": "sentence-transformers/all-MiniLM-L6-v2",
    "detect": "facebook/detr-resnet-50",
    "segment": "facebook/sam2.1-hiera-tiny",
}
_HELD = {
    STEADY: ("chat", "embed", "speech", "arm", "words", "real-chat", "detect"),
    FILLED: ("embed", "rerank", "see", "words", "real-embed", "segment"),
    KILLED: ("chat", "rerank", "speech", "see", "arm", "real-chat", "real-embed"),
}


@dataclass
class Stage:
    grid: Grid
    disk: object  # the filled node's
    versions: dict  # of each model that is swapped: its two sources
    logs: list  # each start's node and file

    def restart(self, node):
        self.grid.restart(node)
        self.logs.append((node, self.grid.servers[node].log))

    def metrics(self, node):
        """By name, with its labels."""
        lines = re.findall(r"^substrate_(\S+) (\S+)$", self.grid[node].get("/metrics").text, re.MULTILINE)
        return {name: int(float(value)) for name, value in lines}


@contextlib.contextmanager
def staged(with_real_models):
    with grid_of() as grid, disk_at(grid.folder / FILLED) as disk:
        (folder := grid.folder / "sources").mkdir()
        sources = _seeded(folder) | (REAL if with_real_models else {})
        grid.start_all(**{node: named({x: sources[x] for x in held if x in sources}) for node, held in _HELD.items()})
        versions = {
            "swapped-chat": [make_checkpoint(folder / f"version-{seed}", seed) for seed in (1, 2)],
            "swapped-tensors": [graphs.saved(folder, graphs.AFFINE.replace("{1, 2,", f"{{{x}, 2,")) for x in (5, 7)],
        }
        yield Stage(grid, disk, versions, [(node, grid.servers[node].log) for node in NODES])


def _seeded(folder):
    transformers.logging.disable_progress_bar()
    return {
        "chat": make_checkpoint(folder / "chat"),
        "embed": make_bert(folder / "embed"),
        "rerank": make_bert(folder / "rerank", "BertForSequenceClassification"),
        "speech": make_whisper(folder / "speech"),
        "see": make_idefics(folder / "see"),
        "arm": make_tiny_policy(folder / "arm"),
        "words": graphs.saved(folder, WORDS),
    }
