"""From a PEFT folder to the files that its base's programs map."""

from substrate.compiler.cache import content_digest
from substrate.compiler.patches import Packing, compile_patches
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.models.lora import Lora
from substrate.node.blueprints.contract import Built, Sites, version_of


class AdapterBlueprint:
    def __init__(self, checkpoint: Checkpoint, sites: Sites, packing: Packing) -> None:
        if not checkpoint.has(ADAPTER_CONFIG):
            raise SetupError(f"{checkpoint} has no {ADAPTER_CONFIG}, so it is no adapter; leave out its base")
        self._checkpoint, self._sites, self._packing = checkpoint, sites, packing

    def build(self, progress: Progress = silent) -> Built:
        lora = Lora(self._checkpoint, [site.weight for sites in self._sites.values() for site in sites], progress)
        files = {layout: compile_patches(sites, lora, self._packing, progress) for layout, sites in self._sites.items()}
        return Built(version_of([repr(lora.config), content_digest(lora.file)]), files)
