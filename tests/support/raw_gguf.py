"""GGUF files of any keys and shapes, whether or not they make a model. Every weight is 1."""

import math
import struct

from tests.support.checkpoints import byte_tokenizer

BYTES = sorted(byte_tokenizer().get_vocab(with_added_tokens=False))  # as a byte-level vocabulary spells them
_MOST_WEIGHTS = 2**24  # of a tensor; the file lacks any more
_STRING, _ARRAY = 8, 9
_CODES = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}


def raw_gguf(metadata, shapes, most_weights=_MOST_WEIGHTS):
    """A key or a shape that the format cannot spell is left out."""
    keys = [_text(key) + value for key, given in metadata.items() if (value := _typed(given))]
    tensors, size = [], 0
    for name, shape in shapes.items():
        if isinstance(shape, list) and all(isinstance(side, int) and 0 <= side < 2**64 for side in shape):
            tensors.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, 4 * size))
            size += min(math.prod(shape), most_weights)
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys)), *keys, *tensors])
    return header + bytes(-len(header) % 32) + struct.pack("<f", 1) * size


def _text(text):
    return struct.pack("<Q", len(data := text.encode(errors="surrogatepass"))) + data


def _typed(value):
    kind, data = _spelt(value)
    return data and struct.pack("<I", kind) + data


def _spelt(value):
    if isinstance(value, str):
        return _STRING, _text(value)
    if isinstance(value, list):
        items = [each for each in map(_spelt, value) if each[1]]
        kind = items[0][0] if items else _STRING
        own = [data for each, data in items if each == kind]
        return _ARRAY, struct.pack("<IQ", kind, len(own)) + b"".join(own)
    if type(value) not in _CODES or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return None, b""
    kind, code = _CODES[type(value)]
    return kind, struct.pack(f"<{code}", value)
