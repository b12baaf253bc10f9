"""A policy in the front end, which reads an observation, and gives the actions their units."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from substrate.core.acting import Actions, ActRequest
from substrate.core.requests import Usage
from substrate.core.versions import version_with
from substrate.ipc.parcels import pack, recipe
from substrate.tasks.act.cameras import CameraImage, square_of
from substrate.tasks.act.chunking import Floats
from substrate.tasks.act.flows import FlowReader
from substrate.tasks.act.job import Actor, Observed
from substrate.tasks.act.observations import ObservationReader
from substrate.tasks.act.processing import Units
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.resources import Lease, in_background, in_worker


class Policy(Model):
    kind = "act"

    def __init__(self, reader: ObservationReader, version: str) -> None:
        self.reader, self.version = reader, version_with(version, reader.digest)

    @property
    def interface(self) -> dict[str, Any]:
        """What a robot must know of it."""
        return self.reader.interface

    def answer(self, chunk: Floats, state: Sequence[float], usage: Usage) -> Actions:
        usage.output_tokens = len(chunk)
        return self.reader.actions(chunk, state)


class FlowPolicy(Policy):
    Output = Floats
    reader: FlowReader

    def __init__(self, reader: FlowReader, version: str, programs: Programs) -> None:
        super().__init__(reader, version)
        self.context, self._cross_kv_bytes = reader.max_tokens, programs.plans[0].limits.cross_kv_bytes
        self.in_engine = recipe(Actor, programs.recipe, reader.patches.places, reader.times())

    async def prepare(self, request: ActRequest, caller: Caller) -> Prepared:
        reader, seen, state = self.reader, await in_background(self.reader.read, request), request.state
        frames, side = seen.frames, reader.patches.side
        lease = Lease(sum(2 * frame.bytes + 12 * side**2 for frame in frames) + self._cross_kv_bytes)

        async def finish(chunks: list[Floats], usage: Usage) -> AsyncIterator[Actions]:
            yield self.answer(chunks[0], state, usage)

        def prepared(squares: list[Floats]) -> Prepared:
            patches = list(map(reader.patches.of, squares))
            inputs = pack(Observed(len(frames), patches, seen.tokens, seen.last_row, seen.noise, seen.guidance))
            return Prepared(inputs, len(seen.tokens), finish=finish, lease=lease)

        await caller.foresee(prepared([]))
        return await from_frames(prepared, square_of, frames, reader.camera_units, caller, side, reader.is_centred)


async def from_frames(
    prepared: Callable[[list[Floats]], Prepared],
    read: Callable[..., Floats],
    frames: Sequence[CameraImage],
    units: Sequence[Units],
    caller: Caller,
    *how: object,
) -> Prepared:
    """Each frame is `read` off the loop, for as long as the caller waits."""
    pairs = list(zip(frames, units, strict=True))
    images: Iterable[Floats] = (read(*pair, *how) for pair in pairs if caller.is_waiting)
    if any(frame.bulky for frame in frames):
        images = [await in_worker(read, *pair, *how) for pair in pairs if caller.is_waiting]
    return await in_background(lambda: prepared(list(images)))
