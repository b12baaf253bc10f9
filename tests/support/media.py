"""Recordings and pictures for tests, benchmarks among them."""

import base64
import io
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Debian's pocketsphinx-testdata, which `make test` installs: LibriVox readings, and names of playing cards.
SPEECH = Path("/usr/share/pocketsphinx/test/data")
READINGS = [SPEECH / f"librivox/sense_and_sensibility_01_austen_64kb-0{n}.wav" for n in (870, 880, 890, 920, 930)]
CARDS = [SPEECH / f"cards/00{n}.wav" for n in range(1, 6)]


def samples_of(wav):
    with wave.open(str(wav) if isinstance(wav, Path) else wav) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def noise(seconds, level=0.1, seed=0):
    return (np.random.default_rng(seed).standard_normal(int(seconds * 16000)) * level * 32767).astype(np.int16)


def bursts(seconds, seed=0):
    """Noise that comes and goes, as speech does."""
    return noise(seconds, seed=seed) * (np.arange(int(seconds * 16000)) % 8000 < 4000)


def recorded(samples, container="wav", codec="pcm_s16le", rate=16000, layout="mono", given_rate=16000, **options):
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        for start in range(0, len(samples), 2**16):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + 2**16].astype(np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = given_rate, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def speckles(width=50, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def label(order=78315):
    draw = ImageDraw.Draw(image := Image.new("RGB", (800, 500), "white"))
    draw.rectangle((15, 15, 785, 485), outline="black", width=4)
    for index, line in enumerate(["SHIP TO: ACME ROBOTICS", "42 HARBOR ROAD", f"ORDER {order}"]):
        draw.text((50, 80 + 130 * index), line, fill="black", font=ImageFont.load_default(52))
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_part(image, detail=None):
    """Of a picture, the bytes of a file, or a URL."""
    file = saved(image) if isinstance(image, Image.Image) else image
    url = file if isinstance(file, str) else f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def showing(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
