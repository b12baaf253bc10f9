import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile

from substrate.core.errors import RequestError
from substrate.core.requests import Image as Given
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.act.cameras import Frame
from substrate.tasks.act.processing import Units
from substrate.tasks.media.pictures import Picture
from substrate.tasks.see.tiling import MARK, Tiling
from tests.support.damage import overwritten
from tests.support.media import saved, speckles

# Left to right: red, grey and white, with the top of the red black.
SHOWN = np.repeat(np.repeat([[[0, 0, 0], [128] * 3, [255] * 3], [[255, 0, 0], [128] * 3, [255] * 3]], 32, 0), 32, 1)
IMAGE = Image.fromarray(SHOWN.astype(np.uint8))
UNDO = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}


def assert_shows(file, expected=SHOWN):
    picture = Picture(file, "image", "messages")
    image = picture.decode()
    assert (image.mode, image.size, picture.size) == ("RGB", (96, 64), (96, 64))
    assert np.abs(np.asarray(image) - expected).mean() < 3


def with_clear_white(mode):
    """What should look white is black, and transparent."""
    white = (SHOWN == 255).all(axis=2, keepdims=True)
    return Image.fromarray(np.dstack([SHOWN * ~white, 255 * ~white]).astype(np.uint8)).convert(mode)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(("orientation", "undo"), [*UNDO.items(), (8, "ROTATE_270")])
def test_a_photo_is_turned_upright(format, orientation, undo):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    assert_shows(saved(IMAGE.transpose(Image.Transpose[undo]), format, exif=exif))


@pytest.mark.parametrize(
    "file",
    [
        saved(IMAGE.convert("CMYK"), "JPEG"),
        saved(IMAGE.convert("CMYK"), "JPEG", icc_profile=b"junk"),
        saved(IMAGE.quantize()),
        saved(IMAGE, "BMP"),
        saved(IMAGE, "GIF", save_all=True, append_images=[IMAGE.rotate(180)]),
        saved(with_clear_white("RGBA")),
        saved(with_clear_white("RGBA"), "WEBP", lossless=True),
        saved(with_clear_white("RGBA").quantize()),
    ],
    ids=["CMYK", "bad profile", "palette", "BMP", "animated", "alpha", "WebP alpha", "palette alpha"],
)
def test_colours_are_as_a_viewer_shows_them(file):
    assert_shows(file)


def test_grey_of_any_depth_keeps_its_levels():
    grey = np.asarray(IMAGE.convert("L"), int)
    deep = Image.fromarray((grey * 257).astype(np.uint16))
    for file in (saved(deep), saved(with_clear_white("LA"))):
        assert_shows(file, grey[..., None])


@pytest.mark.parametrize("side", [9000, 12_000, 100_000])
def test_a_small_file_of_a_huge_image_is_refused_before_it_is_decoded(side, monkeypatch):
    file = bytearray(saved(IMAGE))
    file[16:24] = struct.pack(">2I", side, side)
    file[29:33] = zlib.crc32(file[12:29]).to_bytes(4)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(RequestError, match="80,000,000"):
        Picture(bytes(file), "image", "messages")


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]), st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(format, at, damage):
    file = saved(IMAGE, format)
    try:
        assert Picture(file[:at] + damage + file[at + 2 :], "image", "messages").decode().mode == "RGB"
    except RequestError as error:
        assert error.code == "invalid_image"


MODES = {"JPEG": "L CMYK", "PNG": "1 P LA I;16", "WEBP": "RGBA", "GIF": "P", "BMP": "1 P RGBA", "AVIF": "RGBA"}


@pytest.fixture(scope="module")
def unusual_files():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image, kinds = IMAGE.resize((12, 8)), ((format, mode) for format, modes in MODES.items() for mode in modes.split())
    return [saved(image.convert("L").convert(mode), format, exif=exif) for format, mode in kinds]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@given(st.data())
def test_whatever_its_header_says_a_picture_is_refused_or_has_the_size_that_admission_saw(unusual_files, data):
    file = data.draw(st.sampled_from(unusual_files).flatmap(overwritten))
    try:
        shown = (picture := Picture(file, "image", "messages")).decode()
    except RequestError as error:
        assert error.code == "invalid_image"
    else:
        assert (shown.mode, shown.size) == ("RGB", picture.size)


SIDES = st.integers(1, 70) | st.sampled_from([1, 3000])


@settings(max_examples=40)
@given(SIDES, SIDES, st.booleans())
def test_a_picture_of_any_shape_gives_the_tiles_that_were_spelled_and_a_whole_square(idefics, width, height, split):
    tiling, image = Tiling(Checkpoint.open(str(idefics))), Image.new("RGB", (width, height), "white")
    tiles = tiling.cut(image, grid := tiling.grid(image.size, split))
    assert len(tiles) * tiling.rows == tiling.spell(grid).count(MARK)
    assert all(tile.size == tiling.tile_bytes and tile.min() == 255 for tile in tiles)
    square = Frame("top", Given(saved(image, "BMP"))).square(30, Units())
    assert square[-1, -1].tolist() == [1, 1, 1] and np.isin(square, (-1, 1)).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"garbage!" * 4, b"II*\0\xff\xff\xff\x7f", b"MM"])
def test_damaged_exif_data_is_ignored(format, exif):
    assert_shows(saved(IMAGE, format, exif=b"Exif\0\0" + exif))


@given(st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]), st.integers(0, 5))
def test_long_base64_is_read_however_it_is_written(encode, extra):
    file = saved(speckles(300, 300), "BMP") + bytes(extra)
    text = encode(file).decode()
    for source in (text, text.rstrip("=\n"), f"data:image/bmp;base64,{text}"):
        assert Picture(source, "image", "messages").file == file


def test_a_tiff_is_refused_with_the_formats_that_are_read():
    with pytest.raises(RequestError, match="JPEG, PNG"):
        Picture(saved(IMAGE, "TIFF"), "image", "messages")
