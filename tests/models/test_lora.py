"""Adapters that peft saved, in compiled programs, against peft in float32; and what their files may say."""

import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from substrate.backends.contract import Span
from substrate.compiler.build import best_instruction_set, usable_instruction_sets
from substrate.core.errors import SetupError
from substrate.models.checkpoint import Checkpoint
from substrate.models.provenance import are_other_models
from substrate.tasks.vision_language.tiling import Tiling
from tests.support.adapters import load_adapter, make_adapter
from tests.support.checkpoints import ODD_SHAPES, make_checkpoint
from tests.support.encoders import IMAGE_TOKEN, TILE_ROWS, WINDOW_FRAMES
from tests.support.media import speckles
from tests.support.programs import load_program, output_of, random_tokens, relative_error, scored_span

TOKENS = random_tokens(50)
IDS = torch.tensor([TOKENS])
SETTINGS = {
    "plain": {"r": 16, "lora_alpha": 32},
    "two layers": {"r": 1, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 4},
    "rslora": {"r": 40, "lora_alpha": 12, "use_rslora": True},
    "patterns": {"rank_pattern": {"o_proj": 3, r"layers\.1\..*_proj": 20}, "alpha_pattern": {"down_proj": 30}},
    "head": {"target_modules": ["lm_head", "up_proj"], "lora_alpha": 16},
}
PREFIX = "base_model.model.model.layers.1.mlp.up_proj"


def trained(model, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | settings)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3 / parameter.shape[1] ** 0.5)
    model.save_pretrained(folder)
    return model


async def assert_as_close_as_the_base(ours, theirs, model, base, folder, weights, **settings):
    """`ours` takes an adapter or None, and `theirs` takes a model."""
    with torch.no_grad():
        plain = theirs(model).numpy()
        adapted = theirs(trained(model, folder, **settings)).numpy()
    base_error = relative_error(await ours(None), plain)
    assert relative_error(await ours(load_adapter(folder, base, weights)), adapted) < 1.5 * base_error
    assert relative_error(plain, adapted) > (1.5 if weights == "int4" else 5) * base_error


@pytest.mark.parametrize(
    ("settings", "shape", "weights", "instruction_set"),
    [
        *((name, "ragged", "int8", best_instruction_set()) for name in SETTINGS),
        ("plain", "tiny", "int4", best_instruction_set()),  # which other tests compile too
        *(pytest.param("plain", "ragged", "int4", each, marks=pytest.mark.full) for each in usable_instruction_sets()),
        ("head", "wide heads", "bf16", best_instruction_set()),
    ],
)
async def test_a_language_model(device, tmp_path, settings, shape, weights, instruction_set):
    base = make_checkpoint(tmp_path / "base", **ODD_SHAPES.get(shape, {}))
    program, span = load_program(base, weights, instruction_set), scored_span(TOKENS, 0, range(4))
    await assert_as_close_as_the_base(
        lambda adapter: output_of(device, program, [replace(span, adapter=adapter)]),
        lambda model: model(IDS).logits[0],
        *(transformers.LlamaForCausalLM.from_pretrained(base), base, tmp_path / "adapter", weights),
        **SETTINGS[settings],
    )


async def test_a_vision_language_model_and_its_image_encoder(device, idefics, tmp_path):
    decoder, encoder = (load_program(idefics, pages=8, index=index) for index in (0, 1))
    image, tiling = speckles(), Tiling(Checkpoint.open(str(idefics)))
    tiles = tiling.cut(image, tiling.grid(image.size, is_detailed=True))
    tokens = np.array([*TOKENS[:5], *[IMAGE_TOKEN] * TILE_ROWS * len(tiles), *TOKENS[5:20]])
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(idefics)([image], return_tensors="pt")

    async def ours(adapter):
        rows, spans = np.zeros((len(tokens), 78), "f"), [Span(tiling.places, features=tile) for tile in tiles]
        seen = [await output_of(device, encoder, [replace(span, adapter=adapter)]) for span in spans]
        rows[tokens == IMAGE_TOKEN] = np.vstack(seen)
        text = replace(scored_span(tokens.tolist()[:64], 0, range(8)), features=rows[:64], adapter=adapter)
        return await output_of(device, decoder, [text])

    await assert_as_close_as_the_base(
        ours,
        lambda model: model(torch.tensor(tokens[None]), pixel_values=pixels["pixel_values"]).logits[0, :64],
        *(transformers.Idefics3ForConditionalGeneration.from_pretrained(idefics), idefics, tmp_path, "int8"),
    )


async def test_an_embedding_model(device, bert, tmp_path):
    program = load_program(bert)
    await assert_as_close_as_the_base(
        lambda adapter: output_of(device, program, [Span(TOKENS, adapter=adapter)]),
        lambda model: torch.nn.functional.normalize(model(IDS).last_hidden_state.mean(1)),
        *(transformers.AutoModel.from_pretrained(bert), bert, tmp_path, "int8"),
        lora_alpha=16,
    )


async def test_a_speech_model_and_its_encoder(device, whisper, tmp_path):
    decoder, encoder = (load_program(whisper, pages=8, index=index) for index in (0, 1))
    frames = np.random.default_rng(0).standard_normal((WINDOW_FRAMES, 13), np.float32)

    async def ours(adapter):
        window = Span([0] * len(frames), features=frames, cross_kv=encoder.new_cross_kv(), adapter=adapter)
        await output_of(device, encoder, [window])
        text = replace(scored_span(TOKENS, 0, range(4)), cross_kv=window.cross_kv, adapter=adapter)
        return await output_of(device, decoder, [text])

    await assert_as_close_as_the_base(
        ours,
        lambda model: model(input_features=torch.tensor(frames.T[None]), decoder_input_ids=IDS).logits[0],
        *(transformers.WhisperForConditionalGeneration.from_pretrained(whisper), whisper, tmp_path, "int8"),
    )


async def test_a_row_is_identical_alone_and_among_other_adapters(device, tiny, tmp_path):
    ranks = [4, 16, 33]
    adapters = [None, *(load_adapter(make_adapter(tmp_path / str(r), tiny, r, r), tiny) for r in ranks)]
    program, lengths = load_program(tiny), [1, 1, 1, 1, 7, 1, 16, 2, 3, 1, 1, 5]
    spans = [
        replace(scored_span(TOKENS[:length], 0, [index]), adapter=adapters[which])
        for index, (length, which) in enumerate(zip(lengths, [0, 1, 2, 3, 3, 3, 1, 0, 2, 2, 1, 3], strict=True))
    ]
    alone = [await output_of(device, program, [span]) for span in spans]
    np.testing.assert_array_equal(await output_of(device, program, spans), np.vstack(alone))
    assert len({rows.tobytes() for rows in alone[:4]}) == 4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora = True is not supported"),
        ({"edit": lambda x: x.update({"score.weight": np.ones(2, "f")})}, "score.weight is a tensor that the base"),
        ({"edit": lambda x: x.update({"lm_head.weight": np.ones((9, 2), "f")})}, "if tokens were added"),
        ({"peft_type": "IA3"}, "peft_type = IA3 is not"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa is not"),
        ({"r": 5}, "has rank 4, and adapter_config.json says 5"),
        ({"rank_pattern": {"(": 4}}, "is malformed"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"alpha_pattern": {"(.*)*!": 4}}, "could take too long to match"),
        ({"lora_alpha": 1e9, "strength": 1e12}, "make huge weights together"),
        ({"rank": 513}, "the limit is 512"),
        ({"edit": dict.clear}, "holds no LoRA tensors"),
        ({"edit": lambda x: x.pop(f"{PREFIX}.lora_B.weight")}, "up_proj needs both"),
        ({"edit": lambda x: x[f"{PREFIX}.lora_B.weight"].fill(np.nan)}, f"{PREFIX}.lora_B.weight"),
        ({"edit": lambda x: x.update({"embed_tokens.lora_embedding_A": np.ones(1)})}, "lora_embedding_A is not the A"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, changes, words):
    with pytest.raises(SetupError) as raised:
        load_adapter(make_adapter(tmp_path, tiny, **changes), tiny)
    assert words in raised.value.message


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"intermediate_size": 64}, r"mlp\.\w+\.lora_.\.weight has shape \((4, 64|64, 4)\), not "),
        ({"num_hidden_layers": 3}, r"layers\.2\..*lora_A\.weight is for a layer that the base does not have"),
    ],
)
def test_an_adapter_for_another_base_is_refused_with_the_tensor(tiny, tmp_path, other, words):
    with pytest.raises(SetupError, match=words):
        load_adapter(make_adapter(tmp_path / "adapter", make_checkpoint(tmp_path / "other", **other)), tiny)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("base", "settings", "copy"),
    [
        ("tiny", {"target_modules": ["lm_head"]}, "lm_head.base_layer.weight"),
        ("tiny", {"modules_to_save": ["embed_tokens", "norm"]}, "embed_tokens.weight"),
        ("bert", {"target_modules": ["query"], "bias": "all"}, "query.base_layer.bias"),
        ("whisper", {"target_modules": ["q_proj"], "modules_to_save": ["proj_out"]}, "proj_out.weight"),
    ],
)
def test_a_copy_of_the_bases_tensor_is_taken_unless_it_has_changed(request, tmp_path, base, settings, copy, dtype):
    kind = {"tiny": "AutoModelForCausalLM", "bert": "AutoModel", "whisper": "AutoModelForSpeechSeq2Seq"}[base]
    base = request.getfixturevalue(base)
    trained(getattr(transformers, kind).from_pretrained(base, dtype=dtype), tmp_path, **settings)
    load_adapter(tmp_path, base)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    tensors[name := next(name for name in tensors if name.endswith(copy))].view(-1)[-1] += 0.1
    save_file(tensors, file)
    with pytest.raises(SetupError, match=f"{name} differs from the base's.*merge_and_unload"):
        load_adapter(tmp_path, base)


def test_an_adapter_that_names_other_weights_is_refused_and_one_whose_base_has_moved_is_not(tmp_path):
    own, other = (make_checkpoint(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    trained(transformers.LlamaForCausalLM.from_pretrained(own), adapter := tmp_path / "adapter")
    with pytest.raises(SetupError, match=f"was trained on {own}, and its base {other} has other weights"):
        load_adapter(adapter, other)
    moved = shutil.copytree(own, tmp_path / "moved")
    transformers.LlamaForCausalLM.from_pretrained(own, dtype=torch.float16).save_pretrained(moved)
    load_adapter(adapter, moved)
    shutil.rmtree(own)
    load_adapter(adapter, moved)


@pytest.mark.parametrize(
    ("named", "are_other"),
    [
        ("meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Meta-Llama-3-8B-Instruct", True),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", True),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", False),
        ("acme/our-chat", False),
        ("./Llama-3.1-8B", False),
        ("/models/Llama-3.1-8B", False),
    ],
)
def test_ids_alone_refuse_only_what_cannot_be_a_copy(named, are_other):
    assert are_other_models(named, "meta-llama/Llama-3.1-8B-Instruct") == are_other
