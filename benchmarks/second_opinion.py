"""llama.cpp's logits beside ours, from its own conversions of seeded checkpoints. It fails if they disagree.

python -m benchmarks.second_opinion     (after peers/build_llama_cpp.sh)

Each figure is a relative error over all logits. Ours are the graph's, in float32. llama.cpp keeps keys and values in 16
bits, and rounds the inputs of MXFP4 products to 8. It also truncates YaRN's range, which gpt_oss_mxfp4, like the
released model, does not.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.accuracy import llama_logits
from benchmarks.command import parser_for
from tests.support.architectures import their_logits
from tests.support.converted_families import save_converted_families, their_float_model
from tests.support.programs import random_tokens, reference_logits, relative_error, typical_error

TOKENS = random_tokens(170)  # past every window, and llama.cpp's chunks of 64 rows
MOST_ERROR, MOST_MXFP4_ERROR = 0.005, 0.04


def main():
    parser_for(__doc__).parse_args()
    wrong = []
    print("| checkpoint | Substrate from transformers | llama.cpp from Substrate | in nine rows of ten |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for name, folder in save_converted_families(Path(root)).items():
            ours, peers = reference_logits(folder / "model.gguf", TOKENS), llama_logits(folder / "model.gguf", TOKENS)
            own = relative_error(ours, their_logits(their_float_model(folder), TOKENS))
            typical = typical_error(peers, ours)
            print(f"| {name} | {own:.1e} | {relative_error(peers, ours):.1e} | {typical:.1e} |", flush=True)
            if not typical < (MOST_MXFP4_ERROR if "mxfp4" in name else MOST_ERROR):
                wrong.append(name)
    if wrong:
        sys.exit(f"llama.cpp disagrees on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
