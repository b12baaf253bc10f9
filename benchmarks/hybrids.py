"""Seeded checkpoints of Qwen3.5's shapes, beside llama-server on llama.cpp's own conversion of them to Q8_0.

    python -m benchmarks.hybrids [--rounds 3] [--seconds 60] [4B] [experts]

`experts` is 4 of the 40 layers of Qwen3.5-35B-A3B. Both have SmolLM2's tokenizer. They are kept beside llama.cpp, in
about 20 GB each. The servers take turns, and each ratio is the median over the rounds. Budgets are tried at twice
capacity, as in benchmarks.deadlines, and the step on many threads is predicted as in benchmarks.large_model.
"""

from functools import partial
from statistics import median

import numpy as np
import uvloop

from benchmarks import deadlines, servers
from benchmarks.command import parser_for
from benchmarks.generation import measure, race
from benchmarks.large_model import print_predictions
from substrate.cli.output import print_table
from substrate.registry.blueprints.sources import Source
from tests.support.gguf_files import convert

_ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
_COMMON = {"num_attention_heads": 16, "rope_parameters": _ROPE, "tie_word_embeddings": True, "eos_token_id": 2}
SHAPES = {
    "4B": {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 2560, "intermediate_size": 9216}
    | {"num_hidden_layers": 32, "num_key_value_heads": 4},
    "experts": {"model_type": "qwen3_5_moe_text", "vocab_size": 49_152, "hidden_size": 2048}
    | {"num_hidden_layers": 4, "num_key_value_heads": 2},
}
SCENARIOS = {
    "decode, 1 stream": (1, 1, 16, 48, "stream_tokens_per_s"),
    "512-token prompt": (1, 1, 512, 1, "prompt_tokens_per_s"),
}


def write_checkpoint(folder, shape):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**_COMMON, **shape, pre_tokenizer="smollm")  # for the converter
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    drawn = (torch.randn(2**24) / 64).bfloat16()  # drawing billions would take minutes
    tokenizer = transformers.AutoTokenizer.from_pretrained(servers.SMALL)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            for part in parameter.view(-1).split(2**23):
                part.copy_(drawn[torch.randint(2**23, ()) :][: len(part)])
            parameter += name.endswith("linear_attn.norm.weight")
        (embeddings := model.get_input_embeddings().weight)[: len(tokenizer)] *= 64  # so that only these are said
        assert embeddings is model.get_output_embeddings().weight
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prepared(name):
    """The checkpoint's folder, which `servers.llama_server` takes for a model's name."""
    folder = servers.PEERS / f"Qwen3.5-{name}"
    if not (converted := servers.PEERS / f"{folder.name}-Q8_0.gguf").exists():
        write_checkpoint(folder, SHAPES[name])
        convert([folder], "Q8_0")
        (folder / "model.gguf").rename(converted)
    return folder


async def budgets(server, seconds):
    mix, most = await deadlines.measure(server)
    print_table([await deadlines.row({"capacity": most}, mix, 2 * most, seconds)])


def compare(folder, rounds, seconds):
    (plan,) = Source(str(folder), "int8").read().plans
    with servers.substrate(str(folder)) as ours:
        with servers.llama_server(folder.name, slots=1) as llama:
            sides = {"Substrate": partial(measure, ours), "llama-server": partial(measure, llama)}
            for name, scenario in SCENARIOS.items() if rounds else ():
                own, theirs = race(sides, scenario, rounds, plan)[0].values()
                ratios = np.divide(own, theirs)
                figures = f"{median(own):.1f} | {median(theirs):.1f} | {median(ratios):.2f}×"
                print(f"| {folder.name} | {name} | {figures} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)
        if seconds:
            uvloop.run(budgets(ours, seconds))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    print(f"{servers.hardware()}; tokens a second\n\n| model | work | Substrate | llama-server | ratio | range |")
    for folder in map(prepared, options.shapes):
        compare(folder, options.rounds, options.seconds)
        print_predictions(folder, "int8")


if __name__ == "__main__":
    main()
