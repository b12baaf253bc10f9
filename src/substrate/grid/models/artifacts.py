"""Models' files: in the object store, which has a bucket for each region, and on the nodes that hold them."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path

from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from substrate.core.errors import UnavailableError
from substrate.core.faults import log
from substrate.core.progress import Progress, silent
from substrate.core.threads import in_thread
from substrate.grid.shared.bus import Bus
from substrate.grid.shared.records import ModelRecord
from substrate.models.checkpoint import Checkpoint
from substrate.models.lora import WEIGHTS_FILE
from substrate.models.sources import file_of, pin
from substrate.registry.blueprints.compiled import CompiledBlueprint
from substrate.registry.blueprints.drafted import blaming_the_draft
from substrate.registry.blueprints.targets import read_checkpoint
from substrate.registry.blueprints.vision import ReadyBlueprint
from substrate.registry.listing import Listing
from substrate.registry.places import Places, delete_copies, files_at, name_for
from substrate.store.cache import has_digest

_STALL_S = 15
_DRAFT = "draft"  # the folder, among a model's files, of its draft's
ABANDONED_S = 3600.0


def files_for(listing: Listing, places: Places) -> tuple[dict[str, Path], str, str, str | None]:
    """A listing's files; the names of those that are its source and its draft, unless they are folders; and its commit.

    Nodes then need no way to Hugging Face.
    """
    if listing.is_upstream:
        return {}, "", "", None
    pinned = Places(pin(places.source), None)
    (files, main), drafts_main = _downloaded(pinned.source, bool(listing.base)), ""
    if places.draft:
        with blaming_the_draft():
            drafts, drafts_main = _downloaded(pin(places.draft), is_adapter=False)
        files |= {f"{_DRAFT}/{name}": path for name, path in drafts.items()}
    return files, main, drafts_main, pinned.commit


def _downloaded(pinned: str, is_adapter: bool) -> tuple[dict[str, Path], str]:
    if file_of(pinned):
        return files_at(pinned)
    if (checkpoint := Checkpoint.open(pinned)).pinned and is_adapter:
        checkpoint.fetch(WEIGHTS_FILE)
    elif not is_adapter:
        blueprint = read_checkpoint(checkpoint, None, 1)  # every format reads the same files
        if not isinstance(blueprint, ReadyBlueprint):
            checkpoint.weight_files(silent)
        if checkpoint.pinned and isinstance(blueprint, CompiledBlueprint):
            blueprint.read_task()  # which fetches a policy's statistics
    return files_at(pinned)


class Artifacts:
    def __init__(self, bus: Bus, folder: Path, region: str) -> None:
        self._bus, self._folder, self._region = bus, folder.absolute(), region
        self._next_sweep_s = time.monotonic() + ABANDONED_S / 4

    def source_of(self, record: ModelRecord) -> str:
        return str(self._folder_of(record) / record.main) if not record.listing.is_upstream else record.listing.source

    def draft_of(self, record: ModelRecord) -> str | None:
        if not record.listing.draft:
            return None
        file = f"{_DRAFT}/{record.drafts_main or Path(record.listing.draft).name}"
        return str(self._folder_of(record) / (file if file in record.files else _DRAFT))

    async def open_bucket(self) -> ObjectStore:
        """Only a region's own nodes make its bucket, since NATS puts a new stream in the cluster that was asked."""
        with self._bus.reaching():
            jetstream, name = self._bus.jetstream, _bucket(self._region)
            try:
                return await jetstream.object_store(name)
            except NotFoundError:
                return await self._bus.replicated(lambda count: jetstream.create_object_store(name, replicas=count))

    async def upload(self, files: Mapping[str, Path], digests: Mapping[str, str], region: str) -> None:
        with self._bus.reaching():
            bucket = await (self.open_bucket() if region == self._region else self._bucket_of(region))
            for name, path in files.items():
                if await _size_in(bucket, digests[name]) is None:
                    if not await in_thread(partial(has_digest, path, digests[name])):  # or every node would get it
                        raise UnavailableError(f"{name} does not match its checksum", code="model_unavailable")
                    with path.open("rb") as file:
                        await bucket.put(digests[name], file)

    async def replenish(self, record: ModelRecord) -> None:
        """Gives this region's bucket what it lacks, so that the region can repair itself when others are lost."""
        await self.upload({name: self._folder_of(record) / name for name in record.files}, record.files, self._region)

    async def fetch(self, record: ModelRecord, regions: Iterable[str], progress: Progress) -> None:
        """Files are checked where they will stay, so the loader finds their digests in the cache."""
        files = {name: self._folder_of(record) / name for name in record.files}
        try:
            damaged = await _delete_damaged(files, record.files)
            for name, path in files.items():
                if name in damaged:
                    log.warning("%s is damaged, and is fetched again", path)
                if not path.exists():
                    self._folder.mkdir(mode=0o700, exist_ok=True)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    unfinished = path.with_name(f"{path.name}.{record.revision}")
                    try:
                        await self._download(record.files[name], [self._region, *regions], unfinished, progress)
                        unfinished.rename(path)
                    finally:
                        unfinished.unlink(missing_ok=True)
            if damaged := await _delete_damaged(files, record.files):
                raise UnavailableError(f"{damaged[0]} does not match its checksum", code="model_unavailable")
        except OSError as error:
            raise UnavailableError(
                f"cannot write to {self._folder}: {error.strerror}", code="model_unavailable"
            ) from error

    async def delete(self, digests: Collection[str], regions: Iterable[str]) -> None:
        for region in regions if digests else ():
            with contextlib.suppress(UnavailableError), self._bus.reaching():
                bucket = await self._bucket_of(region)
                for digest in digests:
                    if await _size_in(bucket, digest) is not None:
                        await bucket.delete(digest)

    async def sweep(self, needed: Collection[str]) -> None:
        """Now and then, deletes from the region's bucket what an add that was cut short has left there."""
        if time.monotonic() < self._next_sweep_s:
            return
        self._next_sweep_s, limit = time.monotonic() + ABANDONED_S / 4, time.time() - ABANDONED_S
        with self._bus.reaching(), contextlib.suppress(NotFoundError):
            bucket = await self._bucket_of(self._region)
            for name in {each.name for each in await bucket.list(ignore_deletes=True)} - {*needed}:
                if datetime.fromisoformat((await bucket.get_info(name)).mtime or "").timestamp() < limit:
                    await bucket.delete(name)

    def prune(self, sources: Collection[str]) -> None:
        delete_copies(self._folder, sources)

    async def _download(self, digest: str, regions: list[str], path: Path, progress: Progress) -> None:
        for region in dict.fromkeys(regions):
            with self._bus.reaching(), contextlib.suppress(NotFoundError):
                bucket = await self._bucket_of(region)
                if (size := await _size_in(bucket, digest)) is None:
                    continue
                with path.open("wb") as file:
                    getting, written = asyncio.create_task(bucket.get(digest, file)), -1
                    try:
                        while not getting.done() and written < (written := file.tell()):
                            progress("fetching", written / max(size, 1))
                            await asyncio.wait([getting], timeout=_STALL_S)
                        await asyncio.wait_for(getting, 0.1)
                    finally:
                        getting.cancel()
                return
        raise UnavailableError(f"{path.stem} is not in the object store", code="grid_unavailable")

    async def _bucket_of(self, region: str) -> ObjectStore:
        return await self._bus.jetstream.object_store(_bucket(region))

    def _folder_of(self, record: ModelRecord) -> Path:
        return self._folder / name_for(record.files)


async def _delete_damaged(files: Mapping[str, Path], digests: Mapping[str, str]) -> list[str]:
    """Returns their names."""
    damaged = await in_thread(lambda: [x for x in files if files[x].exists() and not has_digest(files[x], digests[x])])
    for name in damaged:
        files[name].unlink(missing_ok=True)
    return damaged


def _bucket(region: str) -> str:
    return f"substrate_models_{region}"


async def _size_in(bucket: ObjectStore, digest: str) -> int | None:
    try:
        return (await bucket.get_info(digest)).size or 0
    except NotFoundError:
        return None
