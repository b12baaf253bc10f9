"""The choice among tilings, on a GPU whose times are made up."""

import json
import random
from types import SimpleNamespace

from substrate.backends.cuda.tuning import tune
from substrate.registry.blueprints.sources import Source
from tests.support.shapes import LLAMAS


class TimedGpu:
    """A launch takes the time that `times_ms` has for its tiling."""

    capability = 90

    def __init__(self, name, times_ms):
        self.name, self.times_ms, self.clock = name, times_ms, SimpleNamespace(ms=0)

    def capture(self, tilings):
        return lambda: setattr(self.clock, "ms", self.clock.ms + sum(self.times_ms.get(x, 0) for x in tilings))

    def stopwatch(self):
        started_ms = self.clock.ms
        return lambda: lambda: self.clock.ms - started_ms


def test_the_fastest_tilings_are_chosen_once_for_each_kind_of_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMAS["1B"]))
    (script,) = Source(str(tmp_path), capability=90).read().scripts
    choices = [(bucket, [own, *others]) for bucket, rivals in script.rivals.items() for own, others in rivals.items()]
    assert sum(len(tilings) > 1 for _, tilings in choices) > 20
    for name in ("one kind", "another"):
        draw = random.Random(name)
        gpu = TimedGpu(name, {tiling: draw.choice([1, 2, 3]) for _, tilings in choices for tiling in tilings})
        chosen = tune(gpu, script, lambda _, tiling: tiling, lambda rows: None)
        for bucket, tilings in choices:
            assert chosen.get(bucket, {}).get(tilings[0], tilings[0]) == min(tilings, key=gpu.times_ms.get)
        assert tune(TimedGpu(name, None), script, None, None) == chosen
