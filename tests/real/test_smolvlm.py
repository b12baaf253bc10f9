"""SmolVLM and SmolVLM2 against transformers' processor, and on a drawn label."""

import numpy as np
import pytest
import torch
import transformers

from substrate.core.generation import Conversation, Image, Message
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.vision_language.model import VisionPromptReader
from substrate.tasks.vision_language.tiling import MARK
from tests.real.conftest import MODELS
from tests.support.media import image_part, label, showing, speckles
from tests.support.servers import serving

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "What text is on label 12?"


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(MODELS["see"], backend="pil")


@pytest.fixture(scope="module")
def reader():
    return VisionPromptReader(Checkpoint.open(MODELS["see"]))


def processed(processor, image, split):
    text = processor.apply_chat_template(showing({"type": "image"}, QUESTION), add_generation_prompt=True)
    return processor(text=text, images=[image], do_image_splitting=split)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("size", [(800, 500), (333, 1001), (64, 64), (3000, 751), (2500, 1)])
def test_pixels_and_prompt_tokens_are_transformers(processor, reader, size, split):
    image, tiling = speckles(*size), reader.format
    expected, grid = processed(processor, image, split), tiling.grid(size, split)
    text = reader.template.render(Conversation((Message("user", (Image(b""), QUESTION)),)))
    assert reader.vocabulary.encode(text.replace(MARK, tiling.spell(grid)), framed=False) == expected["input_ids"][0]

    patches = np.array(tiling.cut(image, grid))[:, np.argsort(tiling.places)].reshape(-1, 32, 32, 16, 16, 3)
    pixels = patches.transpose(0, 5, 1, 3, 2, 4).reshape(-1, 3, 512, 512)
    np.testing.assert_allclose(pixels / np.float32(127.5) - 1, expected["pixel_values"][0], atol=1e-6)


@pytest.mark.parametrize("detail", ["low", pytest.param("auto", marks=pytest.mark.full)])
def test_it_reads_a_shipping_label(stock, processor, detail):
    messages = showing(image_part(label(), detail), QUESTION)
    reply = stock.chat.completions.create(model="see", messages=messages, temperature=0, max_tokens=50)
    assert reply.usage.prompt_tokens == len(processed(processor, label(), detail != "low")["input_ids"][0])
    # With all its tiles, transformers in float32 also ends after the first line.
    for line in ("ACME ROBOTICS", "42 HARBOR ROAD", "78315")[: 3 if detail == "low" else 1]:
        assert line in reply.choices[0].message.content.upper()


@pytest.mark.full
def test_smolvlm2_reads_the_label_as_in_transformers(processor):
    """Its own processor needs torchvision, for video. An image is spelt as SmolVLM's spells it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM2)
    images = transformers.SmolVLMImageProcessorPil.from_pretrained(SMOLVLM2)
    template = Checkpoint.open(SMOLVLM2).read_json("chat_template.json")["chat_template"]
    given = processed(type(processor)(images, tokenizer, 64, template), label(), False).convert_to_tensors("pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    length = given["input_ids"].shape[1]
    expected = tokenizer.decode(model.generate(**given, max_new_tokens=12, use_cache=True)[0, length:], True)
    with serving(f"see={SMOLVLM2}") as server, server.openai() as stock:
        messages = showing(image_part(label(), "low"), QUESTION)
        reply = stock.chat.completions.create(model="see", messages=messages, temperature=0, max_tokens=12)
    assert "SHIP TO" in expected
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content.strip()) == (length, expected.strip())
