"""A policy in the front end, which reads an observation, and gives the actions their units."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from substrate.core.acting import Actions, ActRequest
from substrate.core.requests import Usage
from substrate.core.versions import version_with
from substrate.ipc.parcels import pack, recipe
from substrate.tasks.act.cameras import square_of
from substrate.tasks.act.job import Actor, Floats, Observed
from substrate.tasks.act.observations import ObservationReader
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.media.resources import Lease, in_background, in_worker


class Policy(Model):
    kind = "act"
    Output = Floats

    def __init__(self, reader: ObservationReader, version: str, programs: Programs) -> None:
        self.reader, self.context = reader, reader.max_tokens
        self._cross_kv_bytes = programs.plans[0].limits.cross_kv_bytes
        self.version = version_with(version, reader.digest)
        self.in_engine = recipe(Actor, programs.recipe, reader.patches.places, reader.times())

    @property
    def interface(self) -> dict[str, Any]:
        """What a robot must know of it."""
        sizes = self.reader.policy
        shapes = {
            "state_size": self.reader.state_size,
            "action_size": sizes.action_size,
            "chunk_size": sizes.config.chunk_size,
        }
        return {"cameras": self.reader.cameras} | shapes

    async def prepare(self, request: ActRequest, caller: Caller) -> Prepared:
        seen = await in_background(self.reader.read, request)
        frames, side = seen.frames, self.reader.patches.side
        lease = Lease(sum(2 * frame.bytes + 12 * side**2 for frame in frames) + self._cross_kv_bytes)

        def prepared(squares: list[Floats]) -> Prepared:
            inputs = pack(Observed(len(frames), squares, seen.tokens, seen.state_row, seen.noise))
            return Prepared(inputs, len(seen.tokens), finish=self._finish, lease=lease)

        await caller.foresee(prepared([]))
        pairs = list(zip(frames, self.reader.camera_units, strict=True))
        squares: Iterable[Floats] = (frame.square(side, units) for frame, units in pairs if caller.is_waiting)
        if any(frame.bulky for frame in frames):
            squares = [await in_worker(square_of, frame, side, units) for frame, units in pairs if caller.is_waiting]
        return await in_background(lambda: prepared(list(map(self.reader.patches.of, squares))))

    async def _finish(self, chunks: list[Floats], usage: Usage) -> AsyncIterator[Actions]:
        usage.output_tokens = len(actions := self.reader.actions(*chunks))
        yield actions
