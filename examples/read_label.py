"""Reads the text in a photo. With time to spare, the server looks at it closely; otherwise, as one tile.

.venv/bin/substrate serve see=HuggingFaceTB/SmolVLM-256M-Instruct --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/read_label.py PHOTO
"""

import sys

from substrate import Client

if len(sys.argv) != 2:
    sys.exit(__doc__)

with Client() as client:
    question = "What text is on this label?"
    print(client.generate("see", question, images=[sys.argv[1]], temperature=0, max_tokens=60, budget_ms=15_000))
