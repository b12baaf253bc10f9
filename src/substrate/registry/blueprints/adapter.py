"""From a PEFT folder to the files that its base's programs map."""

from pathlib import Path

from substrate.compiler.patches import Packing, compile_patches
from substrate.core.errors import SetupError
from substrate.core.progress import Progress, silent
from substrate.core.versions import version_of
from substrate.models.checkpoint import ADAPTER_CONFIG, Checkpoint
from substrate.models.lora import Lora
from substrate.models.provenance import StoredWeights, check_copies, check_named_base, checkpoint_at
from substrate.registry.blueprints.contract import Built, Sites
from substrate.store.cache import cached, content_digest
from substrate.tasks.adapted import TextSettings


class AdapterBlueprint:
    def __init__(self, checkpoint: Checkpoint, sites: Sites, packing: Packing, base: str, place: str) -> None:
        """`base` is its base's source, whose files are at `place`."""
        if not checkpoint.has(ADAPTER_CONFIG):
            raise SetupError(f"{checkpoint} has no {ADAPTER_CONFIG}, so it is no adapter; leave out its base")
        self._checkpoint, self._sites, self._packing, self._base = checkpoint, sites, packing, base
        self._place = place

    def build(self, progress: Progress = silent) -> Built:
        lora = Lora(self._checkpoint, [site.weight for sites in self._sites.values() for site in sites], progress)
        self._check_base(lora)
        files = {layout: compile_patches(sites, lora, self._packing, progress) for layout, sites in self._sites.items()}
        text = TextSettings(self._checkpoint)
        return Built(version_of([repr(lora.config), content_digest(lora.file), text.version]), files, text)

    def _check_base(self, lora: Lora) -> None:
        if not (base := checkpoint_at(self._base, self._place)):
            if lora.copies:
                fault = f"cannot be compared with the base's, since {self._base} is a bundle or a GGUF file, or is gone"
                raise lora.misfit(min(lora.copies), f"{fault}; if it is unchanged, use save_embedding_layers=False")
            return
        check_named_base(lora, base)
        if lora.copies:  # which may take seconds to compare, so the cache notes that they passed
            weights = StoredWeights(base)

            def compare(mark: Path) -> None:
                check_copies(lora, weights)
                mark.touch()

            cached("adapter-checks", map(content_digest, (lora.file, *weights.files)), compare)
