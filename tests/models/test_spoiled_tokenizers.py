"""Whatever tokenizer.json holds, it is read or else refused in our own words, though the library panics."""

import contextlib
import json
import struct

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from substrate.core.errors import SetupError, SubstrateError
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.tokenizer import encode_up_to, encode_whole, framed_sample, open_tokenizer
from tests.support.spoiling import or_refused, spoiled


def byte_pairs():
    pieces = {piece: token for token, piece in enumerate(["<unk>", "▁", "a", "▁a", "b"])}
    tokenizer = Tokenizer(models.BPE(pieces, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B:1", [("<s>", 5)])
    return tokenizer


def unigrams(trie=bytes(1024)):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("▁", -1), ("a", -2), ("b", -2)], 0))
    tokenizer.normalizer = normalizers.Precompiled(struct.pack("<I", len(trie)) + trie + b"a\0")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def opened(folder, description):
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text(description)
    return open_tokenizer(Checkpoint.open(str(folder)))


@pytest.mark.parametrize("good", [byte_pairs, unigrams])
def test_a_spoiled_tokenizer_is_refused_or_can_be_used(tmp_path, good):
    assert encode_whole(opened(tmp_path, good().to_str()), "a", framed=False)
    for document in spoiled(json.loads(good().to_str()), 0.3, ["<s>"], items=3):
        with or_refused(document, SetupError):
            tokenizer = opened(tmp_path, json.dumps(document))
            tokenizer.decode_batch([[token] for token in range(6)])
            for text in "ab a<s> \0é漢🙂", " ", "":
                with contextlib.suppress(SubstrateError):
                    tokenizer.decode(encode_whole(tokenizer, text, framed=True))
            framed_sample(tokenizer, is_pair=True)


def test_damage_that_only_one_text_meets_fails_that_text(tmp_path):
    units = [0] * 256
    units[ord("b")] = 9999 << 10 | 1 << 8 | ord("b")  # its replacement is said to lie far outside the table
    tokenizer = opened(tmp_path, unigrams(struct.pack("<256I", *units)).to_str())
    with pytest.raises(SubstrateError, match="its file is damaged"):
        next(encode_up_to(tokenizer, ["a b"], 9))
    with pytest.raises(SubstrateError, match="its file is damaged"):
        encode_whole(tokenizer, "b", framed=True)
    assert encode_whole(tokenizer, "a", framed=True) == [1, 2]
