"""Models' files: in the object store, which has a bucket for each region, and on the nodes that hold them."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nats.js.errors import NotFoundError

from substrate.core.errors import RequestError, UnavailableError
from substrate.core.faults import log
from substrate.core.progress import Progress, silent
from substrate.core.threads import in_thread
from substrate.grid.models.bucket import CHUNK_BYTES, Bucket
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

_CHUNKS_AT_ONCE = 32
_DRAFT = "draft"  # the folder, among a model's files, of its draft's
ABANDONED_S = 3600.0


def files_for(
    listing: Listing, places: Places, may_download: bool = True
) -> tuple[dict[str, Path], str, str, str | None]:
    """A listing's files; the names of those that are its source and its draft, unless they are folders; and its commit.

    Nodes then need no way to Hugging Face.
    """
    if listing.is_upstream:
        return {}, "", "", None
    pinned = Places(pin(places.source), None)
    (files, main), drafts_main = _downloaded(pinned.source, bool(listing.base), may_download), ""
    if places.draft:
        with blaming_the_draft():
            drafts, drafts_main = _downloaded(pin(places.draft), False, may_download)
        files |= {f"{_DRAFT}/{name}": path for name, path in drafts.items()}
    return files, main, drafts_main, pinned.commit


def _downloaded(pinned: str, is_adapter: bool, may_download: bool) -> tuple[dict[str, Path], str]:
    if not may_download and Places(pinned, None).commit:
        message = "this node would download the weights, and is in none of their tenant's regions; ask one that is"
        raise RequestError(message, status=409, code="conflict")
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
        self._loose: set[tuple[str, int]] = set()  # at the last sweep

    def source_of(self, record: ModelRecord) -> str:
        return str(self._folder_of(record) / record.main) if not record.listing.is_upstream else record.listing.source

    def draft_of(self, record: ModelRecord) -> str | None:
        if not record.listing.draft:
            return None
        file = f"{_DRAFT}/{record.drafts_main or Path(record.listing.draft).name}"
        return str(self._folder_of(record) / (file if file in record.files else _DRAFT))

    async def open_bucket(self) -> Bucket:
        """Only a region's own nodes make its bucket, since NATS puts a new stream in the cluster that was asked."""
        with self._bus.reaching():
            return await Bucket.open(self._bus, self._bus.keyring.current, self._region)

    async def upload(self, files: Mapping[str, Path], digests: Mapping[str, str], region: str) -> None:
        with self._bus.reaching():
            for name, path in files.items():
                if not (buckets := await self._buckets_of(region)) and region != self._region:
                    raise UnavailableError(f"the region {region} has no bucket yet", code="grid_unavailable")
                if all(size is None for size in [await each.size_of(digests[name]) for each in buckets]):
                    if not await in_thread(partial(has_digest, path, digests[name])):  # or every node would get it
                        raise UnavailableError(f"{name} does not match its checksum", code="model_unavailable")
                    bucket = buckets[0] if buckets else await self.open_bucket()
                    with path.open("rb") as file:
                        await bucket.put(digests[name], iter(partial(file.read, CHUNK_BYTES), b""))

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
                for bucket in await self._buckets_of(region):
                    for digest in digests:
                        await bucket.delete(digest)

    async def sweep(self, needed: Collection[str]) -> None:
        """Now and then, deletes from the region's bucket what an add that was cut short has left there."""
        if time.monotonic() < self._next_sweep_s:
            return
        self._next_sweep_s, limit = time.monotonic() + ABANDONED_S / 4, time.time() - ABANDONED_S
        with self._bus.reaching(), contextlib.suppress(NotFoundError):
            bucket = await self.open_bucket()
            for digest, info in (await bucket.files()).items():
                if digest not in needed and datetime.fromisoformat(info.mtime or "").timestamp() < limit:
                    await bucket.delete(digest)
            before, self._loose = self._loose, await bucket.loose_chunks()
            for subject, _ in before & self._loose:
                await self._bus.jetstream.purge_stream(bucket.stream, subject=subject)

    def prune(self, sources: Collection[str]) -> None:
        delete_copies(self._folder, sources)

    async def _download(self, digest: str, regions: list[str], path: Path, progress: Progress) -> None:
        for region in dict.fromkeys(regions):
            with self._bus.reaching(), contextlib.suppress(NotFoundError):
                for bucket in await self._buckets_of(region):
                    if (size := await bucket.size_of(digest)) is None:
                        continue
                    with path.open("wb") as file:
                        async with bucket.get(digest) as chunks:
                            while await in_thread(partial(_write_some, chunks, file)):
                                progress("fetching", file.tell() / size)
                    return
        raise UnavailableError(f"{path.stem} is not in the object store", code="grid_unavailable")

    async def _buckets_of(self, region: str) -> list[Bucket]:
        """It has two while the secret is being changed, and the new one comes first."""
        return [found for key in self._bus.keyring.keys if (found := await Bucket.find(self._bus, key, region))]

    def _folder_of(self, record: ModelRecord) -> Path:
        return self._folder / name_for(record.files)


async def _delete_damaged(files: Mapping[str, Path], digests: Mapping[str, str]) -> list[str]:
    """Returns their names."""
    damaged = await in_thread(lambda: [x for x in files if files[x].exists() and not has_digest(files[x], digests[x])])
    for name in damaged:
        files[name].unlink(missing_ok=True)
    return damaged


def _write_some(chunks: Iterator[bytes], file: BinaryIO) -> int:
    return sum(map(file.write, itertools.islice(chunks, _CHUNKS_AT_ONCE)))
