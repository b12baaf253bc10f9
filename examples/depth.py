"""Estimates the depth of a photo's pixels, and draws it in grey. With this model, what is nearer is lighter.

.venv/bin/substrate serve depth=depth-anything/Depth-Anything-V2-Small-hf --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/depth.py PHOTO DRAWN.png
"""

import sys

import numpy as np
from PIL import Image

from substrate import Client

if len(sys.argv) != 3:
    sys.exit(__doc__)

with Client() as client:
    depth = client.depth("depth", sys.argv[1]).array
print(f"{depth.shape[1]} × {depth.shape[0]} values, from {depth.min():.2f} to {depth.max():.2f}")
Image.fromarray(np.interp(depth, (depth.min(), depth.max()), (0, 255)).astype(np.uint8)).save(sys.argv[2])
