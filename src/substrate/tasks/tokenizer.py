"""Opens a checkpoint's tokenizer."""

from tokenizers import Tokenizer

from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Without the truncation and the padding that it may have been saved with."""
    description = checkpoint.read_text("tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(description)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{checkpoint}: tokenizer.json is damaged: {error}") from error
    if not tokenizer.get_vocab_size():
        raise SetupError(f"{checkpoint}: tokenizer.json has no tokens")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
