"""A vision-language model, as the node sees it. A request without images is that of a plain language model."""

import hashlib
from collections.abc import Sequence

from substrate.backends.contract import Program, Span
from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Conversation, Delta, GenerateRequest
from substrate.core.requests import Image
from substrate.engine.contract import Job
from substrate.engine.encoder import Encoder
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Caller
from substrate.tasks.generate.model import LanguageModel
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.vision_language.choice import Tile, VisionChoice
from substrate.tasks.vision_language.tiling import MARK, Tiling


class VisionPromptReader(PromptReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, content_in_parts=True)
        self.tiling = Tiling(checkpoint)
        if self.vocabulary.encode(MARK, framed=False) != [self.tiling.token]:
            raise SetupError(f"{checkpoint}: the tokenizer's {MARK} is not config.json's image_token_id")


class _Shown:
    """One image of a request, as far as its header tells, and then its tiles."""

    def __init__(self, number: int, image: Image, tiling: Tiling) -> None:
        self._picture, self._tiling = Picture(image.source, f"image {number}", "messages"), tiling
        self.grid = tiling.grid(self._picture.size, split=image.detail != "low")
        self.count = self.grid[0] * self.grid[1] + 1
        self.bulky = self._picture.bulky
        self.digest = hashlib.sha256(self._picture.file).digest()
        self.lease = Lease(len(image.source) + self.count * tiling.tile_bytes)
        self.tiles: list[Tile] = []

    def decode(self) -> None:
        for tile, patches in zip(self.tiles, self._tiling.cut(self._picture.decode(), self.grid), strict=True):
            tile.patches = Span(self._tiling.places, features=patches)


class VisionLanguageModel(LanguageModel):
    def __init__(self, reader: VisionPromptReader, version: str, program: Program, encoder: Program) -> None:
        super().__init__(reader, version, program)
        self._tiling, self._encoder = reader.tiling, Encoder(encoder)
        self.runners.append(self._encoder)

    async def open(self, request: GenerateRequest, caller: Caller[Delta]) -> Sequence[Job]:
        if not request.images:
            return await super().open(request, caller)
        images, choices = await in_background(self._lay_out, request, caller)
        caller.foresee(choices)
        for image in images:
            await in_background(image.decode, bulky=image.bulky)
        return choices

    def _lay_out(self, request: GenerateRequest, caller: Caller[Delta]) -> tuple[list[_Shown], list[VisionChoice]]:
        tiling, vocabulary, context = self._tiling, self.reader.vocabulary, self.context
        images = [_Shown(number, image, tiling) for number, image in enumerate(request.images, 1)]

        def render(conversation: Conversation) -> str:
            first, *others = self.reader.template.render(conversation).split(MARK)
            if len(others) != len(images):
                message = f"the model's chat template shows {len(others)} of these {len(images)} images"
                raise RequestError(f"{message}; send images in a user's message", param="messages")
            return first + "".join(tiling.spell(image.grid) + text for image, text in zip(images, others, strict=True))

        try:
            (tokens,) = self.reader.read(request, self.decoder.program.width, context, render)
        except RequestError as error:
            if error.code == "context_length_exceeded" and any(image.count > 1 for image in images):
                error.message += f'. With `detail: "low"` an image takes about {tiling.rows}'
            raise
        starts = iter([position for position, token in enumerate(tokens) if token == tiling.token][:: tiling.rows])
        for image in images:
            image.tiles = [Tile(at := next(starts), at + tiling.rows, image.lease) for _ in range(image.count)]
        tiles = [tile for image in images for tile in image.tiles]
        marks = {image.tiles[0].start: image.digest + bytes(f"{image.grid}", "ascii") for image in images}
        caller.usage.input_tokens, caller.usage.cached_tokens = len(tokens), 0
        sequences = (self.decoder.sequence(tokens, marks, caller.scope) for _ in range(request.n))
        form = self.reader.forms.form_for(request, tokens, self.decoder.program.width)
        return images, [
            VisionChoice(tiles, self._encoder, index, request, sequence, context, vocabulary, form, caller)
            for index, sequence in enumerate(sequences)
        ]
