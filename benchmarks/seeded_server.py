"""`substrate serve --device cuda` for one folder that has no weights: seeded ones are drawn on the GPU."""

import argparse
import zlib

import torch
import uvloop

from substrate.backends.cuda import gpu
from substrate.core.progress import silent
from substrate.registry.blueprints.cuda import CudaBlueprint
from substrate.registry.blueprints.sources import Source
from substrate.server.config import Options
from substrate.server.serve import serve
from substrate.server.settings import settle


def draw(weight, start, rows):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "--weights", "--data-dir"):
        parser.add_argument(name)
    parser.add_argument("--port", type=int)
    options = vars(parser.parse_args())
    folder = options.pop("folder")
    CudaBlueprint.find_version, CudaBlueprint.open_weights = lambda *_: "seeded", lambda *_: draw
    Source(folder, options["weights"], capability=gpu.the_gpu().capability).read().build(silent)  # or a child would
    uvloop.run(serve(settle([f"chat={folder}"], Options(device="cuda", grpc_port=0, **options), None), Quiet()))


if __name__ == "__main__":
    main()
