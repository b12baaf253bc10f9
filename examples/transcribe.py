"""Prints the words in a recording.

.venv/bin/substrate serve speech=openai/whisper-tiny --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/transcribe.py RECORDING
"""

import sys

from substrate import Client

if len(sys.argv) != 2:
    sys.exit(__doc__)

with Client() as client:
    print(client.transcribe("speech", sys.argv[1]))
