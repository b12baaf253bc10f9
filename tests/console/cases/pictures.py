"""Images in the playground, and what is drawn over them."""

import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from tests.console.user import (
    HOSTILE,
    answer_of,
    control,
    sign_in,
    upload,
)
from tests.support.media import saved, speckles


def test_labels_entities_and_depth_are_shown_as_the_server_answered(page):
    def cells(name):
        return page.locator(f"td[data-name={name}]")

    sign_in(page, at="playground", model="classify")
    control(page, "Texts").fill(f"one\n{HOSTILE}")
    _, reply = answer_of(page, "Classify", "/v1/classify")
    expect(cells("Text")).to_have_text(["one", HOSTILE])
    expect(cells("Score")).to_have_text([f"{max(each['probs']):.4f}" for each in reply["data"]])

    control(page, "Model").select_option("entities")
    control(page, "Texts").fill(HOSTILE)
    entities = answer_of(page, "Classify", "/v1/classify")[1]["data"][0]["entities"]
    assert entities
    expect(cells("Text")).to_have_text([each["text"] for each in entities])
    expect(cells("Label")).to_have_text([each["label"] for each in entities])

    control(page, "Model").select_option("things")
    control(page, "What to label").select_option("image")
    upload(page, "Image", saved(speckles()))
    _, reply = answer_of(page, "Classify", "/v1/classify")
    expect(cells("Label")).to_have_text([each["label"] for each in reply["data"][0]["top"]])

    control(page, "Model").select_option("depth")
    (image := Image.new("RGB", (200, 100), (5, 5, 5))).paste((30, 30, 30), (100, 0, 200, 50))  # both look black
    upload(page, "Image", saved(image))
    expect(page.locator(".picture")).to_be_visible()
    answer_of(page, "Estimate", "/v1/vision/depth")
    drawn = painted(page, 128)[2:-2, 2:-2]
    assert (drawn[:42, 104:].all(), drawn[54:].any(), drawn[:, :92].any()) == (True, False, False)


def open_picture(page, kind, reply):
    """Detectors and segmenters have no tiny checkpoint, so their replies are given. The image is 200 × 100, black."""
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": kind, "kind": kind}]}))
    page.route(f"**/v1/vision/{kind}", lambda route: route.fulfill(json=reply))
    sign_in(page, at="playground")
    upload(page, "Image", file := saved(Image.new("RGB", (200, 100))))
    expect(page.locator(".picture")).to_be_visible()
    return file


def painted(page, level=40):
    """Which of the image's pixels are no longer black, on the screen."""
    shot = Image.open(io.BytesIO(page.locator(".picture").screenshot())).convert("L")
    return np.asarray(shot.resize((200, 100), Image.Resampling.BOX)) > level


def test_boxes_are_drawn_where_the_objects_are(page):
    file = open_picture(page, "detect", {"objects": [{"label": "<b>cup", "score": 0.97, "box": [50, 20, 150, 80]}]})
    sent, _ = answer_of(page, "Detect", "/v1/vision/detect")
    assert base64.b64decode(sent["image"].partition(",")[2]) == file
    expect(page.locator(".box")).to_have_text(["<b>cup 97%"])
    ys, xs = np.nonzero((drawn := painted(page))[2:-2, 2:-2])
    assert [xs.min() + 2, ys.min() + 2, xs.max() + 3, ys.max() + 3] == pytest.approx([50, 20, 150, 80], abs=1)
    assert not drawn[40:75, 55:145].any()


def test_masks_are_drawn_and_marks_are_made_by_pointer_or_by_keyboard(page):
    y, x = np.mgrid[:100, :200]
    mask = (x > 120) & (x < 180) & ((y < x - 110) | (x > 170))  # some of its runs span several columns
    edges = np.flatnonzero(np.diff(mask.T.ravel())) + 1
    counts = np.diff([0, *edges, mask.size]).tolist()
    open_picture(page, "segment", {"masks": [{"score": 0.9, "size": [100, 200], "counts": counts}]})

    def prompt():
        sent, _ = answer_of(page, "Segment", "/v1/vision/segment")
        return {name: value for name, value in sent.items() if name not in ("model", "image")}

    assert prompt() == {}
    drawn = painted(page)
    assert (drawn & mask).sum() / (drawn | mask)[1:-1, 1:-1].sum() > 0.9

    picture = page.get_by_role("application")
    for key in ["ArrowLeft", "Space", "ArrowDown", "x", "Space", "Backspace"]:
        picture.press(key)
    assert prompt() == {"points": [[96, 50, 1], [96, 52, 0]]}
    for key in ["b", "ArrowUp", "ArrowRight", "b"]:
        picture.press(key)
    assert prompt() == {"boxes": [[96, 50, 100, 52]]}

    def at(x, y):
        frame = picture.bounding_box()
        return {"x": frame["width"] * x / 200, "y": frame["height"] * y / 100}

    picture.click(position=at(30, 70))
    assert prompt() == {"points": [[30, 70, 1]]}
    picture.hover(position=at(160, 90))
    page.mouse.down()
    picture.hover(position=at(20, 10))
    page.mouse.up()
    assert prompt() == {"boxes": [[20, 10, 160, 90]]}


def test_a_turned_webp_is_shown_as_the_server_sees_it(page):
    open_picture(page, "detect", {})
    (stored := Image.new("RGB", (30, 20))).paste("white", (0, 0, 10, 10))
    read = """image => {
        const pen = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
        pen.drawImage(image, 0, 0);
        return [...pen.getImageData(0, 0, pen.canvas.width, pen.canvas.height).data.filter((_, at) => at % 4 == 0)];
    }"""
    for orientation in range(1, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        stored.save(file := io.BytesIO(), "WEBP", lossless=True, exif=exif)
        upload(page, "Image", file.getvalue(), "image/webp")
        seen = np.asarray(ImageOps.exif_transpose(Image.open(file)))[..., 0]
        assert page.locator(".picture img").evaluate(read) == seen.ravel().tolist(), orientation
