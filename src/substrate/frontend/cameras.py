"""The newest frame of a camera wins, and those that it replaces are never decoded. A robot counts as one camera,
and its observation as a frame.

A camera has one current frame, which is being decoded or is in an engine, and one next frame, which waits as it came.
The next is decoded when the current has ended. If no step has begun on the current, the engine ends it early.
"""

import asyncio
from collections import defaultdict
from typing import Protocol

from substrate.core.clock import now_ms

# A frame stays in its engine for as long as decoding it took, and at least for this long, in which an idle engine
# begins it. Otherwise none would ever begin, if frames come faster than they are decoded.
_LEAST_STAY_MS = 5
# A frame that replaces another goes to the end of the engine's queue. So once later requests have passed a camera so
# many times for each camera of its model, its frame keeps its place.
_MAX_PASSES = 4


class Frame(Protocol):
    @property
    def arrived_ms(self) -> float: ...

    def supersede(self) -> None:
        """Ends it, unless a step has begun on it."""


class Camera:
    def __init__(self, of_its_model: "dict[tuple[str, str], Camera]") -> None:
        self._of_its_model = of_its_model
        self.current: Frame | None = None
        self._next: tuple[Frame, asyncio.Event] | None = None
        self._newest_ms = self._decoding_since_ms = 0.0
        self._stays_until_ms: float | None = None  # once the current frame is in an engine
        self._queued_since_ms: float | None = None  # when it first had a frame there, since its last answer
        self._passes = 0
        self._replacing: asyncio.TimerHandle | None = None

    def add(self, frame: Frame) -> asyncio.Event:
        """The event is set when the frame may be decoded, or has been replaced."""
        turn = asyncio.Event()
        if frame.arrived_ms < self._newest_ms:  # a newer one was read sooner
            frame.supersede()
            turn.set()
            return turn
        if self._next:
            self._next[0].supersede()
            self._next[1].set()
        self._next, self._newest_ms = (frame, turn), frame.arrived_ms
        if self.current:
            self._replace_soon()
        else:
            self._advance()
        return turn

    def note_submitted(self) -> None:
        now = now_ms()
        self._stays_until_ms = now + max(now - self._decoding_since_ms, _LEAST_STAY_MS)
        self._queued_since_ms = self._queued_since_ms or now
        self._replace_soon()

    def note_computed(self, submitted_ms: float, is_own: bool) -> None:
        """Of any request to its model."""
        if is_own:
            self._queued_since_ms, self._passes = None, 0
        elif self._queued_since_ms and submitted_ms > self._queued_since_ms:
            self._passes += 1

    def remove(self, frame: Frame) -> None:
        if frame is self.current:
            self._advance()
        elif self._next and frame is self._next[0]:
            self._next = None

    def _advance(self) -> None:
        if self._replacing:
            self._replacing.cancel()
        self.current = self._stays_until_ms = self._replacing = None
        if self._next:
            (self.current, turn), self._next, self._decoding_since_ms = self._next, None, now_ms()
            turn.set()

    def _replace_soon(self) -> None:
        if self._next and self._stays_until_ms and not self._replacing:
            wait_s = max(self._stays_until_ms - now_ms(), 0) / 1000
            self._replacing = asyncio.get_running_loop().call_later(wait_s, self._replace)

    def _replace(self) -> None:
        self._replacing = None
        if self.current and self._next and self._passes < _MAX_PASSES * len(self._of_its_model):
            self.current.supersede()


class Cameras:
    """Those that have a frame on this node."""

    def __init__(self) -> None:
        self._by_model: dict[str, dict[tuple[str, str], Camera]] = defaultdict(dict)

    def find(self, model: str, tenant: str, name: str) -> Camera:
        cameras = self._by_model[model]
        return cameras.get((tenant, name)) or cameras.setdefault((tenant, name), Camera(cameras))

    def remove(self, model: str, tenant: str, name: str, frame: Frame) -> None:
        if camera := (cameras := self._by_model[model]).get((tenant, name)):
            camera.remove(frame)
            if not camera.current:
                del cameras[tenant, name]
        if not cameras:
            del self._by_model[model]

    def note_computed(self, model: str, request: object, submitted_ms: float) -> None:
        for camera in self._by_model.get(model, {}).values():
            camera.note_computed(submitted_ms, is_own=request is camera.current)
