"""`substrate serve --device cuda` for one folder that has no weights: seeded ones are drawn on the GPU.

With --capability it only compiles the model, for such a GPU. That must come first.
"""

import argparse
import sys
import zlib

import uvloop

from substrate.core.progress import silent
from substrate.ipc.channel import start_child
from substrate.registry.blueprints.cuda import CudaBlueprint
from substrate.registry.blueprints.sources import Source
from substrate.server import engine


def draw(weight, start, rows):
    import torch

    from substrate.backends.cuda import gpu

    where, shape = gpu.the_gpu().where, (min(rows, weight.shape[0] - start), *weight.shape[1:])
    if len(shape) == 1:
        return torch.ones(shape, device=where)
    generator = torch.Generator(where).manual_seed(zlib.crc32(f"{weight.name} {start}".encode()))
    return torch.randn(shape, generator=generator, device=where) / weight.inputs**0.5


class Quiet:
    def listening(self, *_):
        pass

    def progress(self, name):
        return silent

    def ready(self, *_):
        pass


def seed_all_weights():
    CudaBlueprint.find_version, CudaBlueprint.open_weights = lambda *_: "seeded", lambda *_: draw


def main():
    if sys.argv[1:2] == ["engine"]:
        seed_all_weights()
        return engine._main(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "--weights", "--data-dir"):
        parser.add_argument(name)
    for name in ("--capability", "--port"):
        parser.add_argument(name, type=int)
    options = vars(parser.parse_args())
    folder, capability = options.pop("folder"), options.pop("capability")
    seed_all_weights()
    if capability:
        return Source(folder, options["weights"], capability=capability).read().build(silent)

    from substrate.server.config import Options
    from substrate.server.serve import serve
    from substrate.server.settings import settle

    engine.start_child = lambda _, *arguments: start_child("benchmarks.seeded_server", "engine", *arguments)
    given = Options(device="cuda", grpc_port=0, speculation=False, **options)
    return uvloop.run(serve(settle([f"chat={folder}"], given, None), Quiet()))


if __name__ == "__main__":
    main()
