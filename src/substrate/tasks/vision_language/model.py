"""A vision-language model in the front end. A request without images is that of a plain language model."""

import hashlib
from dataclasses import replace

from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Conversation, GenerateRequest
from substrate.core.requests import Image
from substrate.ipc.parcels import recipe
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Caller, Prepared, Programs
from substrate.tasks.generate.job import Images, ImageTile, Prompts
from substrate.tasks.generate.model import LanguageModel, for_engine, prepared
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.resources import Lease, in_background
from substrate.tasks.vision_language.job import VisionGenerator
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
        self.digest = hashlib.sha256(self._picture.file).digest()
        self.lease = Lease(len(image.source) + self.count * tiling.tile_bytes)
        self.tiles: list[ImageTile] = []

    async def decode(self) -> None:
        for tile, patches in zip(self.tiles, await self._tiling.tiles_of(self._picture, self.grid), strict=True):
            tile.patches = patches


class VisionLanguageModel(LanguageModel):
    def __init__(self, reader: VisionPromptReader, version: str, programs: Programs) -> None:
        self._tiling = reader.tiling
        super().__init__(reader, version, programs)

    def draft_with(self, smaller: LanguageModel | None) -> None:
        spelling = self.reader.vocabulary.spelling(self.width)
        self.in_engine = recipe(VisionGenerator, self.programs.recipe, spelling, self._tiling.places)

    async def prepare(self, request: GenerateRequest, caller: Caller) -> Prepared:
        if not request.images:
            return await super().prepare(request, caller)
        images, prompts = await in_background(self._lay_out, request, caller.scope)
        await caller.foresee(prepared(replace(prompts, form=None)))
        for image in images:
            await image.decode()
        return await in_background(prepared, prompts, [image.lease for image in images])

    def _lay_out(self, request: GenerateRequest, scope: bytes) -> tuple[list[_Shown], Prompts]:
        tiling, context = self._tiling, self.context
        images = [_Shown(number, image, tiling) for number, image in enumerate(request.images, 1)]

        def render(conversation: Conversation) -> str:
            first, *others = self.reader.template.render(conversation).split(MARK)
            if len(others) != len(images):
                message = f"the model's chat template shows {len(others)} of these {len(images)} images"
                raise RequestError(f"{message}; send images in a user's message", param="messages")
            return first + "".join(tiling.spell(image.grid) + text for image, text in zip(images, others, strict=True))

        try:
            (tokens,) = self.reader.read(request, self.width, context, render)
        except RequestError as error:
            if error.code == "context_length_exceeded" and any(image.count > 1 for image in images):
                error.message += f'. With `detail: "low"` an image takes about {tiling.rows}'
            raise
        starts = iter([position for position, token in enumerate(tokens) if token == tiling.token][:: tiling.rows])
        for image in images:
            image.tiles = [ImageTile(at := next(starts), at + tiling.rows) for _ in range(image.count)]
        tiles = [tile for image in images for tile in image.tiles]
        marks = {image.tiles[0].start: image.digest + bytes(f"{image.grid}", "ascii") for image in images}
        return images, for_engine(self.reader, request, [tokens], self.width, context, scope, Images(tiles, marks))
