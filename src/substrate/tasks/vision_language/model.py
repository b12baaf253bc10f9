"""A vision-language model in the front end. A request without images is that of a plain language model."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from substrate.core.errors import RequestError, SetupError
from substrate.core.generation import Conversation, GenerateRequest, Prompt
from substrate.core.requests import Image
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.ipc.parcels import recipe, remote
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.contract import Caller, Prepared, Programs
from substrate.tasks.generate.job import Images, ImageTile, Prompts
from substrate.tasks.generate.model import LanguageModel, for_engine, prepared
from substrate.tasks.generate.prompts import PortableReader, PromptReader, Render, reader_from
from substrate.tasks.generate.template import OutOfFuelError
from substrate.tasks.media.pictures import Picture
from substrate.tasks.resources import Lease, in_background, in_worker
from substrate.tasks.vision_language.formats import Gemma3Format, Gemma4Format, ImageFormat, QwenFormat
from substrate.tasks.vision_language.job import VisionGenerator
from substrate.tasks.vision_language.tiling import MARK, Tiling

T = TypeVar("T")

_FORMATS = {"gemma3": Gemma3Format, "gemma4": Gemma4Format} | dict.fromkeys(
    ["qwen3_vl", "qwen3_5", "qwen3_5_moe"], QwenFormat
)


class VisionPromptReader(PromptReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        whole = _FORMATS.get(checkpoint.read_json("config.json")["model_type"])
        super().__init__(checkpoint, content_in_parts=not whole)
        self.format: ImageFormat = whole(checkpoint, self.vocabulary.tokenizer) if whole else Tiling(checkpoint)
        if not whole and self.vocabulary.encode(MARK, framed=False) != [self.format.token]:
            raise SetupError(f"{checkpoint}: the tokenizer's {MARK} is not config.json's image_token_id")


class _Shown:
    """One image of a request, as far as its header tells, and then its tiles."""

    def __init__(self, number: int, image: Image, format: ImageFormat) -> None:
        self.picture = Picture(image.source, f"image {number}", "messages")
        self.grid, least = (format.grid(self.picture.size, each) for each in (image.detail != "low", False))
        self.sizes, self.least_rows = format.tiles(self.grid), sum(rows for rows, _ in format.tiles(least))
        self.digest = hashlib.sha256(self.picture.file).digest()
        self.lease = Lease(len(image.source) + sum(format.bytes_of(patches) for _, patches in self.sizes))
        self.tiles: list[ImageTile] = []

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.sizes)


class VisionLanguageModel(LanguageModel):
    def __init__(self, reader: VisionPromptReader, version: str, programs: Programs) -> None:
        self._format = reader.format
        super().__init__(reader, version, programs)

    def draft_with(self, smaller: LanguageModel | None) -> None:
        spelling, draft = self.reader.vocabulary.spelling(self.width), smaller.programs.recipe if smaller else None
        self.in_engine = recipe(VisionGenerator, self.programs.recipe, spelling, draft, list(self._format.places))

    async def prepare(self, request: GenerateRequest, caller: Caller) -> Prepared:
        if not request.images:
            return await super().prepare(request, caller)
        images, prompts = await self._read(functools.partial(self._lay_out, request, caller.scope), request.prompts[0])
        await caller.foresee(prepared(replace(prompts, form=None)))
        for image in images:
            await self._format.fill(image.tiles, image.picture, image.grid)
        return await in_background(prepared, prompts, [image.lease for image in images])

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        def read(render: Render) -> Tokenized:
            return self.reader.tokenize(request, functools.partial(self._spell, render, self._shown(request.images)))

        return await (self._read(read, request.prompt) if request.images else super().tokenize(request))

    async def _read(self, read: Callable[[Render], T], conversation: Prompt | None) -> T:
        """Images are read in a thread. If the template takes long, only its rendering goes to a worker."""
        with contextlib.suppress(OutOfFuelError):
            return await in_background(read, self.reader.template.render)
        assert isinstance(conversation, Conversation)
        text = await in_worker(_render, self.reader.for_workers, conversation)
        return await in_background(read, lambda _: text)

    def _shown(self, images: list[Image]) -> list[_Shown]:
        return [_Shown(number, image, self._format) for number, image in enumerate(images, 1)]

    def _spell(self, render: Render, images: list[_Shown], conversation: Conversation) -> str:
        """The prompt, with each image's rows spelled where the template has marked it."""
        format = self._format
        first, *others = render(conversation).split(format.mark)
        if len(others) != len(images):
            message = f"the model's chat template shows {len(others)} of these {len(images)} images"
            raise RequestError(f"{message}; send images in a user's message", param="messages")
        return first + "".join(format.spell(image.grid) + text for image, text in zip(images, others, strict=True))

    def _lay_out(self, request: GenerateRequest, scope: bytes, render: Render) -> tuple[list[_Shown], Prompts]:
        format, context, images = self._format, self.context, self._shown(request.images)
        try:
            (tokens,) = self.reader.read(request, self.width, context, functools.partial(self._spell, render, images))
        except RequestError as error:
            if error.code == "context_length_exceeded" and any(image.rows > image.least_rows for image in images):
                error.message += f'. With `detail: "low"` an image takes about {images[0].least_rows}'
            raise
        positions = [position for position, token in enumerate(tokens) if token == format.token]
        if len(positions) != sum(image.rows for image in images):
            raise RequestError("a message spells the token that stands for an image's rows", param="messages")
        done = 0
        for image in images:
            for rows, patches in image.sizes:
                image.tiles.append(ImageTile(positions[done], positions[done] + rows, patches))
                done += rows
        for position in positions if format.stand_in is not None else ():
            tokens[position] = format.stand_in or 0
        marks = {image.tiles[0].start: image.digest + bytes(f"{image.grid}", "ascii") for image in images}
        coordinates = format.coordinates(len(tokens), [(image.tiles[0].start, image.grid) for image in images])
        shown = Images([tile for image in images for tile in image.tiles], marks, coordinates)
        return images, for_engine(self.reader, request, [tokens], self.width, context, scope, shown)


@remote
def _render(reader: PortableReader, conversation: Conversation) -> str:
    return reader_from(reader).template.render(conversation)
