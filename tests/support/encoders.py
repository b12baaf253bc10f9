"""Tiny seeded checkpoints of models with an encoder, saved by transformers. No vector divides their sizes."""

import json

import torch
import transformers
from tokenizers import processors

from tests.support.checkpoints import BOS, EOS, byte_tokenizer

BERT = {
    "vocab_size": 264,
    "hidden_size": 70,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "max_position_embeddings": 130,
}
# Whisper's tokens, after the 256 bytes and the byte tokenizer's three.
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, ZERO = range(259, 269)
WINDOW_FRAMES = 300
IMAGE_TOKEN, TILE_ROWS = 259, 9
SIGHT_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}<eot>{% endfor %}>"
)


def save(folder, model_class, config, tokenizer, **files):
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
        torch.nn.init.normal_(parameter, mean=float("norm" in name.lower() and name.endswith("weight")), std=spread)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def make_bert(folder, model_class="BertModel", pooling="mean_tokens", normalized=True, length=100, **changes):
    tokenizer, model_class = byte_tokenizer(), getattr(transformers, model_class)
    pair = "<s> $A </s> $B:1 </s>:1" if model_class.__name__.startswith("Bert") else "<s> $A </s> </s> $B </s>"
    frame = {"single": "<s> $A </s>", "pair": pair, "special_tokens": [("<s>", BOS), ("</s>", EOS)]}
    tokenizer.post_processor = processors.TemplateProcessing(**frame)
    modules = [{"type": "sentence_transformers.models.Transformer"}, {"type": "models.Pooling", "path": "1_Pooling"}]
    modules += [{"type": "sentence_transformers.models.Normalize", "path": "2_Normalize"}] * normalized
    (folder / "1_Pooling").mkdir(parents=True)
    files = {"modules": modules, "1_Pooling/config": {f"pooling_mode_{pooling}": True}}
    config = model_class.config_class(**BERT | {"num_labels": 1} | changes)
    return save(folder, model_class, config, tokenizer, sentence_bert_config={"max_seq_length": length}, **files)


def make_whisper(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([f"<|{token}|>" for token in range(END, ZERO)])
    sizes = {"vocab_size": ZERO + WINDOW_FRAMES // 2 + 1, "num_mel_bins": 13, "d_model": 60, "max_target_positions": 60}
    for part, heads in (("encoder", 3), ("decoder", 5)):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": heads, f"{part}_ffn_dim": 45}
    ids = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    config = transformers.WhisperConfig(max_source_positions=WINDOW_FRAMES // 2, **sizes, **ids)
    generation = ids | {
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "prev_sot_token_id": PREVIOUS,
        "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        "suppress_tokens": [*range(32), *range(127, END)],
        "begin_suppress_tokens": [32, END],
        "alignment_heads": [[0, 3], [1, 0], [1, 4]],
    }
    return save(folder, transformers.WhisperForConditionalGeneration, config, tokenizer, generation_config=generation)


def make_idefics(folder, **text_changes):
    """Pictures become up to 2 × 2 tiles of 30 × 30 pixels, and one more of the whole."""
    tokenizer = byte_tokenizer()
    grid = [f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *grid])
    layers = {"num_hidden_layers": 2, "intermediate_size": 45, "num_attention_heads": 3}
    text = layers | {"model_type": "llama", "vocab_size": 270, "hidden_size": 78, "max_position_embeddings": 512}
    vision = layers | {"hidden_size": 51, "image_size": 30, "patch_size": 5}
    config = transformers.Idefics3Config(
        text_config=text | {"pad_token_id": 0} | text_changes,
        vision_config=vision,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
    )
    processor = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 30}}
    processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    files = {"preprocessor_config": processor, "chat_template": {"chat_template": SIGHT_TEMPLATE}}
    return save(folder, transformers.Idefics3ForConditionalGeneration, config, tokenizer, **files)
