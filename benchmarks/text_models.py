"""Compiled encoders of texts beside ONNX Runtime in float32, both in this process and both given token ids.

    python -m benchmarks.text_models [--rounds 5] [granite] [mpnet] [distilbert] [ner]

ONNX Runtime gets PyTorch's export of transformers' model, with no padding. The last table has the memory of a server
of each model, once it has answered its longest text.
"""

from functools import partial

import numpy as np
import onnxruntime
import uvloop

from benchmarks import servers
from benchmarks.command import parser_for
from benchmarks.encoders import figures, race, texts
from substrate import Client
from substrate.backends.contract import Span
from substrate.backends.cpu.device import CpuDevice
from substrate.cli.output import print_table
from substrate.registry.blueprints.sources import Source
from tests.support.programs import load_program, output_of

MODELS = {
    "granite": ("ibm-granite/granite-embedding-small-english-r2", "AutoModel"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "ner": ("dslim/bert-base-NER", "AutoModelForTokenClassification"),
}
SHAPES = (1, 16, 9), (1, 128, 3), (8, 64, 1), (1, 384, 1), (1, 2048, 1)  # texts, tokens, and repeats in a round


def exported(name):
    if not (path := servers.PEERS / f"{name}.onnx").exists():
        import torch
        import transformers

        source, model_class = MODELS[name]
        model = getattr(transformers, model_class).from_pretrained(source, dtype=torch.float32)
        open_axes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(model, (torch.full((2, 200), 1000),), path, input_names=["ids"], dynamic_shapes=open_axes)
    return path


async def compare(name, rounds):
    options, program, device = onnxruntime.SessionOptions(), load_program(MODELS[name][0]), CpuDevice(servers.THREADS)
    options.intra_op_num_threads = servers.THREADS
    session, rows = onnxruntime.InferenceSession(exported(name), options), []
    for count, tokens, repeats in (shape for shape in SHAPES if shape[1] <= program.limits.context):
        ids = np.random.default_rng(0).integers(1000, 20_000, (count, tokens))
        rivals = {
            "ONNX Runtime": partial(session.run, None, {"ids": ids}),
            "Substrate": partial(output_of, device, program, list(map(Span, ids.tolist()))),
        }
        times, _ = await race(rivals, rounds, repeats)
        label = {"model": name, "texts": f"{count} of {tokens} tokens", "their_ms": np.median(times["ONNX Runtime"])}
        rows.append(label | figures(times, "Substrate", "ONNX Runtime"))
    device.close()
    return rows


def memory(name):
    blueprint = Source(MODELS[name][0]).read()
    (plan,) = blueprint.plans
    with (
        servers.substrate({name: MODELS[name][0]}) as server,
        Client(api_key=servers.KEY, base_url=server.url) as client,
    ):
        getattr(client, blueprint.kind)(name, texts(1, plan.limits.context), truncate=True)
        held, peak = (server.memory_bytes(figure) / 1e6 for figure in ("VmRSS", "VmHWM"))
    packed = plan.weights_bytes / 1e6
    return {"model": name, "packed_mb": packed, "more_mb": held - packed, "at_the_peak": peak - packed}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(servers.hardware())
    print_table([row for name in options.models for row in uvloop.run(compare(name, options.rounds))])
    print_table(list(map(memory, options.models)))


if __name__ == "__main__":
    main()
