import base64
import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile

from substrate.core.errors import RequestError
from substrate.core.requests import Image as Given
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.act.cameras import CameraImage
from substrate.tasks.act.processing import Units
from substrate.tasks.media.colours import with_code_points
from substrate.tasks.media.pictures import Picture
from substrate.tasks.vision_language.tiling import MARK, Tiling
from tests.support.damage import overwritten
from tests.support.media import saved, speckles

pillow_heif.register_heif_opener()  # libheif writes the files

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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
@pytest.mark.parametrize(("orientation", "undo"), [*UNDO.items(), (8, "ROTATE_270")])
def test_a_photo_is_turned_upright(format, orientation, undo):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    assert_shows(saved(IMAGE.transpose(Image.Transpose[undo]), format, exif=exif.tobytes()))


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
MODES |= {"TIFF": "1 P LA I;16 CMYK", "HEIF": "L RGBA"}


@pytest.fixture(scope="module")
def unusual_files():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image, kinds = IMAGE.resize((12, 8)), ((format, mode) for format, modes in MODES.items() for mode in modes.split())
    return [saved(image.convert("L").convert(mode), format, exif=exif.tobytes()) for format, mode in kinds]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@settings(max_examples=400)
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
    assert all(tile.size == tiling.bytes_of(len(tiling.places)) and tile.min() == 255 for tile in tiles)
    square = CameraImage("top", Given(saved(image, "BMP"))).square(30, Units())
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


def read(file):
    return np.asarray(Picture(file, "image", "messages").decode(), int)


def refusal(file):
    with pytest.raises(RequestError) as caught:
        read(file)
    return caught.value.message


def tiff(array, **options):
    """By another writer than the reader's, with its tags before its pixels."""
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def with_tags(file, **values):
    with tifffile.TiffFile(edited := io.BytesIO(file), mode="r+") as opened:
        for name, value in values.items():
            opened.pages[0].tags[name].overwrite(value)
    return edited.getvalue()


def test_another_format_is_told_those_that_are_read():
    assert refusal(saved(IMAGE, "PCX")).endswith("JPEG, PNG, WEBP, GIF, BMP, AVIF, TIFF, HEIC")


RGB, GREY, BLACK = np.asarray(IMAGE), np.asarray(IMAGE.convert("L")), np.asarray(IMAGE.convert("L")) < 100
BILEVEL = Image.fromarray(~BLACK)
FILES = {
    "16-bit RGB": (tiff(RGB.astype("u2") * 257, byteorder=">"), SHOWN),
    "planes": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), SHOWN),
    "tiles": (tiff(RGB, tile=(48, 64), compression="zlib"), SHOWN),
    "BigTIFF": (tiff(RGB, bigtiff=True), SHOWN),
    "pages": (tiff(np.stack([RGB, 255 - RGB])), SHOWN),
    "CMYK": (saved(IMAGE.convert("CMYK"), "TIFF", compression="tiff_lzw"), SHOWN),
    "Lab": (saved(IMAGE.convert("LAB"), "TIFF"), SHOWN),
    "JPEG in TIFF": (saved(IMAGE, "TIFF", compression="jpeg"), SHOWN),
    "TIFF alpha": (saved(with_clear_white("RGBA"), "TIFF"), SHOWN),
    "16-bit grey": (tiff(GREY.astype("u2") * 257, byteorder=">"), GREY[..., None]),
    "zero is white": (tiff(~(GREY.astype("u2") * 257), photometric="miniswhite"), GREY[..., None]),
    "floats": (tiff(GREY / np.float32(255)), GREY[..., None]),
    "bilevel": (tiff(BLACK, photometric="miniswhite"), 255 * ~BLACK[..., None]),
    **{x: (saved(BILEVEL, "TIFF", compression=x), 255 * ~BLACK[..., None]) for x in ("tiff_ccitt", "group3", "group4")},
    "clear 16-bit": (saved(Image.fromarray((GREY.astype("u2") * 257) % 65534), transparency=1), GREY[..., None]),
    "MPO": (saved(IMAGE, "MPO", save_all=True, append_images=[IMAGE.rotate(180)]), SHOWN),
    "HEIC alpha": (saved(with_clear_white("RGBA"), "HEIF", quality=-1), SHOWN),
    "HEIC burst": (saved(IMAGE.rotate(180), "HEIF", save_all=True, append_images=[IMAGE], primary_index=1), SHOWN),
}


@pytest.mark.parametrize("name", FILES)
def test_what_scanners_and_cameras_write_is_read(name):
    assert_shows(*FILES[name])


@pytest.mark.parametrize("orientation", [1, 5, 6])
@pytest.mark.parametrize(
    "options",
    [{}, {"tile_size": 64}, {"matrix_coefficients": 1, "full_range_flag": 0}, {"chroma": 444, "bits": 10}],
    ids=["odd sides", "grid", "BT.709", "10 bits"],
)
def test_a_heic_is_the_picture_that_libheif_was_given(options, orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image, bits = speckles(3, 2).resize((151, 101)), options.get("bits")
    data = (np.asarray(image, "<u2") * 257).tobytes() if bits else image.tobytes()
    pillow_heif.encode(
        "RGB;16" if bits else "RGB", image.size, data, file := io.BytesIO(), exif=exif.tobytes(), **options
    )
    expected = (
        image.transpose(Image.Transpose[{5: "TRANSPOSE", 6: "ROTATE_270"}[orientation]]) if orientation > 1 else image
    )
    assert Picture(file.getvalue(), "image", "messages").size == Image.open(file).size == expected.size
    assert np.abs(read(file.getvalue()) - np.asarray(expected)).mean() < 2.5


P3 = with_code_points(IMAGE.copy(), primaries=12, curve=13).info["icc_profile"]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {"icc_profile": P3}) for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")),
        ("HEIF", {"color_primaries": 12, "transfer_characteristics": 13}),
    ],
)
def test_wide_colours_become_those_of_srgb(format, options):
    """By CSS Color 4, color(display-p3 0.9175 0.2003 0.1386) is sRGB's red."""
    file = saved(Image.new("RGB", (64, 64), (234, 51, 35)), format, quality=100, **options)
    assert np.abs(read(file) - [255, 0, 0]).max() < 12


@pytest.mark.parametrize(("curve", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_an_hdr_heic_has_the_grey_and_the_white_of_srgb(curve, grey, white):
    """BT.2408 gives these signals for a grey card of 26 cd/m² and a white of 203. sRGB has their ratio at 100."""
    for signal, level in ((grey, 100), (white, 255)):
        image = Image.new("RGB", (64, 64), (round(255 * signal),) * 3)
        file = saved(image, "HEIF", quality=-1, color_primaries=9, transfer_characteristics=curve)
        assert np.abs(read(file) - level).max() <= 3


def test_a_profile_that_is_srgb_changes_no_pixel():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (read(saved(speckles(), icc_profile=profile)) == np.asarray(speckles())).all()


@pytest.mark.parametrize(
    ("file", "ending"),
    [
        (saved(speckles(24, 20), "JPEG"), 2),
        (saved(speckles(24, 20), "JPEG", progressive=True), 2),
        (saved(speckles(40, 36), "JPEG", restart_marker_blocks=1, quality=20), 2),
        (saved(Image.new("L", (24, 20), 128), "JPEG"), 2),
        (saved(speckles(12, 8)), 16),
        (saved(speckles(12, 8), "GIF"), 1),
        (saved(speckles(12, 8), "HEIF"), 0),
        (tiff(np.asarray(speckles(12, 8)), rowsperstrip=3), 0),
        (tiff(np.asarray(speckles(12, 8)), compression="zlib"), 0),
    ],
    ids=["JPEG", "progressive", "restarts", "mid-grey", "PNG", "GIF", "HEIC", "TIFF", "deflated TIFF"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_may_lack_its_ending_but_none_of_its_pixels(file, ending, capfd, caplog):
    whole = read(file)
    for missing in range(1, len(file)):
        try:
            assert (read(file[:-missing]) == whole).all(), missing
        except RequestError:
            assert missing > ending
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_file_that_ends_well_but_lacks_pixels_is_refused_in_silence(capfd, caplog):
    jpeg, fax = saved(speckles(), "JPEG"), saved(speckles().convert("1"), "TIFF", compression="group4")
    files = [jpeg[:-400] + jpeg[-2:], with_tags(fax, StripByteCounts=200), with_tags(tiff(RGB), ImageLength=128)]
    files += [with_tags(tiff(RGB, compression="zlib"), StripByteCounts=50), with_tags(tiff(RGB), SamplesPerPixel=987)]
    for file in files:
        assert refusal(file).startswith(("image is damaged", "image is not an image"))
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_tiff_that_has_no_one_look_says_why():
    assert "no agreed white" in refusal(tiff(GREY.astype("f4")))
    assert "no agreed white" in refusal(tiff(GREY.astype("i2")))
    assert "thumbnail" in refusal(tiff(RGB, subfiletype=1))


def test_the_limit_on_pixels_covers_tiles_and_what_a_heic_really_holds():
    assert "80,000,000" in refusal(with_tags(FILES["tiles"][0], TileWidth=2**14, TileLength=2**14))
    file = saved(Image.new("RGB", (640, 640)), "HEIF")
    for side, words in ((10_000, "80,000,000"), (64, "damaged"), (700, "damaged")):
        assert words in refusal(file.replace(struct.pack(">2I", 640, 640), struct.pack(">2I", side, side)))
