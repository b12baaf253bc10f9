"""A checkpoint's tokenizer, as tokenizer.json has it. Many tuned BERTs and RoBERTas are older than that file, and have
only their vocabularies."""

from typing import Any, Literal

import msgspec
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, processors

from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint

_BERTS = "bert", "distilbert"


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    do_basic_tokenize: Literal[True] = True
    add_prefix_space: bool = False


def description_of(checkpoint: Checkpoint) -> str:
    if checkpoint.has("tokenizer.json") or not (checkpoint.has("vocab.txt") or checkpoint.has("merges.txt")):
        return checkpoint.read_text("tokenizer.json")
    settings = checkpoint.read_as("tokenizer_config.json", _Settings, optional=True)
    kind = settings.tokenizer_class or str(checkpoint.read_json("config.json").get("model_type"))
    if (family := kind.partition("Tokenizer")[0].lower()) not in (*_BERTS, "roberta"):
        advice = "save it again with transformers' AutoTokenizer"
        raise SetupError(f"{checkpoint}: it has no tokenizer.json, which a tokenizer of {kind} needs; {advice}")
    added = checkpoint.read_as("added_tokens.json", dict[str, int], optional=True)
    try:
        tokenizer = _word_pieces(checkpoint, settings) if family in _BERTS else _byte_pairs(checkpoint, settings)
    except SetupError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{checkpoint}: its vocabulary is damaged: {error}") from error
    tokenizer.add_tokens(
        [token for token in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(token) is None]
    )
    return str(tokenizer.to_str())


def _word_pieces(checkpoint: Checkpoint, settings: _Settings) -> Any:
    pieces = checkpoint.read_text("vocab.txt").removesuffix("\n").split("\n")
    return BertWordPieceTokenizer(
        {piece: token for token, piece in enumerate(pieces)},
        handle_chinese_chars=settings.tokenize_chinese_chars,
        strip_accents=settings.strip_accents,
        lowercase=settings.do_lower_case,
    )


def _byte_pairs(checkpoint: Checkpoint, settings: _Settings) -> Any:
    pieces, lines = checkpoint.read_as("vocab.json", dict[str, int]), checkpoint.read_text("merges.txt").split("\n")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    tokenizer = ByteLevelBPETokenizer(pieces, merges, settings.add_prefix_space)
    tokenizer.add_special_tokens([token for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>") if token in pieces])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", pieces["</s>"]), ("<s>", pieces["<s>"]))
    return tokenizer
