"""From an ACT checkpoint to a policy that ONNX Runtime runs, since our compiler has no convolution."""

from pathlib import Path

from substrate.backends.onnx.files import OnnxFile, digest_of
from substrate.convert.act import GRAPH_VERSION, ActGraph
from substrate.core.progress import Progress, silent
from substrate.core.versions import version_of
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.contract import Built
from substrate.registry.blueprints.foreign import ConvertedBlueprint
from substrate.store.cache import cached, content_digest
from substrate.tasks.act.one_pass import ActPolicy, ActReader
from substrate.tasks.contract import Model


class ActBlueprint(ConvertedBlueprint):
    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        super().__init__(checkpoint, "act", ("policy",), threads)
        self._reader = ActReader(checkpoint)

    def build(self, progress: Progress = silent) -> Built:
        checkpoint, weights = self.checkpoint, self.checkpoint.weight_files(progress)

        def make(path: Path) -> None:
            ActGraph(str(checkpoint), self._reader.config, checkpoint.stored_tensors(weights)).save(path)

        ingredients = [str(GRAPH_VERSION), "policy", checkpoint.read_text("config.json"), *map(content_digest, weights)]
        file = cached("conversions", ingredients, make)
        return Built(version_of([checkpoint.settings_digest(), digest_of(file)]), {"policy": file})

    def load(self, built: Built, cache_pages: int) -> Model:
        return ActPolicy(self._reader, built.version, self.programs([OnnxFile.at(built.files["policy"])], cache_pages))
