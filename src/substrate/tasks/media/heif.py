"""HEIC, which phones write: pictures coded as HEVC, in the boxes of ISO/IEC 23008-12.

The boxes are read here, and FFmpeg, which also reads recordings, decodes the pictures. The builds of libheif that are
still maintained come with an encoder under the GPL, and PyAV does not show how FFmpeg would arrange a grid's tiles.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import av
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from substrate.tasks.media.colours import UnsupportedImageError, with_code_points

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_ALPHA = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_MAX_FIELDS = 200_000  # a phone's photograph has about 3,000
_MAX_TILES = 4096
_PADDING = 128  # pixels by which a coded picture may be wider and higher than its item
_TURNS = {1: Image.Transpose.ROTATE_90, 2: Image.Transpose.ROTATE_180, 3: Image.Transpose.ROTATE_270}
_MIRRORS = Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT
_SMOOTH = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND

_Crop = tuple[int, int, int, int]


def is_heic(file: bytes) -> bool:
    return file[4:8] == b"ftyp" and any(brand in file[8 : int.from_bytes(file[:4])] for brand in _BRANDS)


class _Fields:
    """Reads big-endian numbers and boxes. All readers of one file count their reads together."""

    def __init__(self, data: memoryview, reads: Iterator[int]) -> None:
        self.rest, self._reads = data, reads

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest) or next(self._reads) > _MAX_FIELDS:
            raise ValueError
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), signed=signed)

    def version(self) -> int:
        return self.number(4) >> 24

    def again(self) -> "_Fields":
        return _Fields(self.rest, self._reads)

    def boxes(self) -> Iterator[tuple[bytes, "_Fields"]]:
        while self.rest:
            size, kind = self.number(4), bytes(self.take(4))
            size = self.number(8) - 16 if size == 1 else size - 8 if size else len(self.rest)
            yield kind, _Fields(self.take(size), self._reads)


@dataclass
class _Item:
    kind: bytes = b""
    extents: list[tuple[memoryview, int, int]] = field(default_factory=list)  # where, from which byte, and how many
    properties: list[tuple[bytes, _Fields]] = field(default_factory=list)
    references: dict[bytes, list[int]] = field(default_factory=dict)

    def find(self, kind: bytes, *starts: bytes) -> _Fields | None:
        found = (x for name, x in self.properties if name == kind and (not starts or x.rest[:4] in starts))
        return next((each.again() for each in found), None)

    def data(self) -> bytes:
        if any(start + size > len(whole) for whole, start, size in self.extents):
            raise ValueError
        return b"".join(whole[start : start + size] for whole, start, size in self.extents)

    @property
    def size(self) -> tuple[int, int]:
        if not (extent := self.find(b"ispe")):
            raise ValueError
        extent.version()
        return extent.number(4), extent.number(4)

    def edits(self) -> tuple[list[Image.Transpose | _Crop], tuple[int, int]]:
        """The crops, turns and mirrorings that are due in this order, and the size after them."""
        edits, (width, height) = list[Image.Transpose | _Crop](), self.size
        for kind, box in ((kind, box.again()) for kind, box in self.properties):
            if kind == b"irot" and (turns := box.number(1) & 3):
                edits.append(_TURNS[turns])
                width, height = (height, width) if turns % 2 else (width, height)
            elif kind == b"imir":
                edits.append(_MIRRORS[box.number(1) & 1])
            elif kind == b"clap":  # its size, and how far its centre is from the picture's
                across, down, x, y = (Fraction(box.number(4, signed=True), box.number(4)) for _ in range(4))
                left, top = max(int(x + (width - across) / 2), 0), max(int(y + (height - down) / 2), 0)
                width, height = min(round(across), width - left), min(round(down), height - top)
                edits.append((left, top, left + width, top + height))
        if min(width, height) < 1 or len(edits) > 3:
            raise ValueError
        return edits, (width, height)


class Heic:
    """A file's primary image. Making one decodes nothing. A damaged file raises exceptions of any kind."""

    def __init__(self, file: bytes) -> None:
        self._items, primary = _read_items(memoryview(file))
        self._item = self._items[primary]
        beside = (each for each in self._items.values() if primary in each.references.get(b"auxl", ()))
        self._alpha = next(filter(_is_alpha, beside), None)
        self.size = self._item.edits()[1]
        layers = [self._tiles_of(each)[0] for each in (self._item, self._alpha) if each]
        self.coded_pixels = max(sum(width * height for width, height in (x.size for x in tiles)) for tiles in layers)
        if sum(size for tiles in layers for tile in tiles for _, _, size in tile.extents) > 2 * len(file):
            raise ValueError  # tiles that share their bytes would make a small file take very long

    def decode(self) -> Image.Image:
        image, primaries, curve = self._picture_of(self._item, "RGB")
        if profile := self._colours(self._item, b"prof", b"rICC"):
            image.info["icc_profile"] = bytes(profile.rest[4:])
        else:
            image = with_code_points(image, primaries, curve)
        if self._alpha:
            image.putalpha(self._picture_of(self._alpha, "L")[0].resize(image.size))
            if b"prem" in self._item.references:
                image.paste(Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA"))
        return image

    def _colours(self, item: _Item, *kinds: bytes) -> _Fields | None:
        return item.find(b"colr", *kinds) or self._tiles_of(item)[0][0].find(b"colr", *kinds)

    def _tiles_of(self, item: _Item) -> tuple[list[_Item], int]:
        """In reading order, with the number of them in a row."""
        tiles, rows, columns = [item], 1, 1
        if item.kind == b"grid":
            whole, start, _ = item.extents[0]
            tiles = [self._items[id] for id in item.references[b"dimg"]]
            rows, columns = whole[start + 2] + 1, whole[start + 3] + 1
        if any(tile.kind != b"hvc1" for tile in tiles):
            raise UnsupportedImageError("is a HEIF file whose image is neither one HEVC picture nor a grid of them")
        ((width, height),) = {tile.size for tile in tiles}
        if not rows * columns == len(tiles) <= _MAX_TILES:
            raise ValueError
        if item.size[0] > columns * width or item.size[1] > rows * height:
            raise ValueError
        return tiles, columns

    def _picture_of(self, item: _Item, mode: str) -> tuple[Image.Image, int, int]:
        """With the code points of its primaries and of its transfer curve."""
        (tiles, columns), image = self._tiles_of(item), Image.new(mode, item.size)
        (width, height), converter = tiles[0].size, VideoReformatter()
        for index, tile in enumerate(tiles):
            self._label(frame := _decoded(tile), item)
            plain = converter.reformat(
                frame,
                format="rgb24" if mode == "RGB" else "gray",
                dst_color_range=ColorRange.JPEG,
                interpolation=_SMOOTH,
                threads=1,
            )
            corner = index % columns * width, index // columns * height
            image.paste(Image.fromarray(plain.to_ndarray()[:height, :width]), corner)
        for edit in item.edits()[0]:
            image = image.crop(edit) if isinstance(edit, tuple) else image.transpose(edit)
        return image, frame.color_primaries, frame.color_trc

    def _label(self, frame: av.VideoFrame, item: _Item) -> None:
        """What the boxes say of its colours wins over what the coded picture says."""
        if given := self._colours(item, b"nclx"):
            given.take(4)
            frame.color_primaries, frame.color_trc, frame.colorspace = (given.number(2) for _ in range(3))
            if given.number(1) >> 7:  # Sony's cameras leave this out, and say it in the coded picture alone
                frame.color_range = ColorRange.JPEG


def _is_alpha(item: _Item) -> bool:
    return (purpose := item.find(b"auxC")) is not None and bytes(purpose.rest[4:]).startswith(_ALPHA)


def _decoded(tile: _Item) -> av.VideoFrame:
    (width, height), settings = tile.size, tile.find(b"hvcC")
    if not settings:
        raise ValueError
    decoder = av.CodecContext.create("hevc", "r")
    decoder.extradata, decoder.thread_count = bytes(settings.rest), 1
    decoder.options = {"err_detect": "explode", "max_pixels": str((width + _PADDING) * (height + _PADDING))}
    frame, *_ = decoder.decode(av.Packet(tile.data())) + decoder.decode(None)
    if frame.is_corrupt or frame.width < width or frame.height < height:
        raise ValueError
    return frame


def _read_items(file: memoryview) -> tuple[dict[int, _Item], int]:
    """All items by their ids, and the id of the primary one."""
    meta = next(box for kind, box in _Fields(file, itertools.count()).boxes() if kind == b"meta")
    meta.version()
    boxes, items = dict(meta.boxes()), defaultdict[int, _Item](_Item)
    (listed := boxes[b"iinf"]).take(4 if listed.version() else 2)
    for _, entry in listed.boxes():
        item = items[entry.number(4 if entry.version() > 2 else 2)]
        item.kind = bytes(entry.take(6)[2:])
    if references := boxes.get(b"iref"):
        id_size = 4 if references.version() else 2
        for kind, box in references.boxes():
            item = items[box.number(id_size)]
            item.references[kind] = [box.number(id_size) for _ in range(box.number(2))]
    _read_places(boxes[b"iloc"], items, [file, *([boxes[b"idat"].rest] if b"idat" in boxes else [])])
    _read_properties(boxes[b"iprp"], items)
    return dict(items), boxes[b"pitm"].number(4 if boxes[b"pitm"].version() else 2)


def _read_places(box: _Fields, items: dict[int, _Item], wholes: list[memoryview]) -> None:
    version, sizes = box.version(), box.number(2)
    offset_size, length_size, base_size, index_size = (sizes >> shift & 15 for shift in (12, 8, 4, 0))
    id_size = 4 if version > 1 else 2
    for _ in range(box.number(id_size)):
        item, whole = items[box.number(id_size)], wholes[box.number(2) & 15 if version else 0]
        box.take(2)
        base = box.number(base_size)
        for _ in range(box.number(2)):
            box.take(index_size if version else 0)
            start = base + box.number(offset_size)
            item.extents.append((whole, start, box.number(length_size) or max(len(whole) - start, 0)))


def _read_properties(box: _Fields, items: dict[int, _Item]) -> None:
    (_, listed), *maps = box.boxes()
    properties = list(listed.boxes())
    for each in (each for kind, each in maps if kind == b"ipma"):
        head = each.number(4)
        id_size, index_size = 4 if head >> 24 else 2, 2 if head & 1 else 1
        for _ in range(each.number(4)):
            item = items[each.number(id_size)]
            # An index counts from 1, and its highest bit says whether a reader may ignore the property.
            indices = [each.number(index_size) % 2 ** (8 * index_size - 1) for _ in range(each.number(1))]
            item.properties += [properties[index - 1] for index in indices if index]
