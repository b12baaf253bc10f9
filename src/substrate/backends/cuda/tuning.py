"""Chooses among the tilings of a program's products by timing them, once for each kind of GPU and program."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from substrate.backends.cuda.gpu import Action, Gpu
from substrate.compiler.cuda.build import ingredients_of
from substrate.compiler.cuda.launches import TUNED_LAUNCHES, Launch, Script, Tiling
from substrate.store.cache import cached

_ROUNDS = 5
_GAIN = 0.995  # a smaller one may be noise

Choices = dict[int, dict[Tiling, Tiling]]  # for each bucket, what takes the place of a launch's own tiling


def tune(gpu: Gpu, script: Script, bind: Callable[[Launch, Tiling], Action], fill: Callable[[int], None]) -> Choices:
    """`fill` makes the step in the program's buffer one of so many rows."""

    def capture(bucket: int, chosen: dict[Tiling, Tiling]) -> Action:
        """Each is timed among its neighbours, since launches overlap."""
        launches = [x for x in script.buckets[bucket][:TUNED_LAUNCHES] if x.need in (None, "prompts")]
        return gpu.capture([bind(x, chosen.get(x.tiling, x.tiling)) for x in launches])

    def time_ms(replay: Action) -> float:
        replay()  # so that the next is sent before the GPU is free
        mark = gpu.stopwatch()
        replay()
        return mark()()

    def best_of(bucket: int) -> list[tuple[Tiling, Tiling]]:
        """The best so far and a rival are timed in turn, since other models may be using the GPU."""
        fill(bucket)
        chosen: dict[Tiling, Tiling] = {}
        best = capture(bucket, chosen)
        for own, rivals in script.rivals[bucket].items():
            for rival in rivals:
                other = capture(bucket, chosen | {own: rival})
                best_ms, other_ms = zip(*((time_ms(best), time_ms(other)) for _ in range(_ROUNDS)), strict=True)
                if min(other_ms) < _GAIN * min(best_ms):
                    chosen[own], best = rival, other
        return list(chosen.items())

    def measure(path: Path) -> None:
        path.write_bytes(msgspec.json.encode({bucket: best_of(bucket) for bucket in tuned}))

    if not (tuned := [bucket for bucket, rivals in script.rivals.items() if any(rivals.values())]):
        return {}
    path = cached("tilings", [gpu.name, repr(script.rivals), *ingredients_of(script, gpu.capability)], measure)
    found = msgspec.json.decode(path.read_bytes(), type=dict[int, list[tuple[Tiling, Tiling]]])
    return {bucket: dict(pairs) for bucket, pairs in found.items()}
