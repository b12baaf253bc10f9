"""Speaks into /v1/realtime with the stock client, for tests and benchmarks."""

import base64
import re

import av
import numpy as np

TRANSCRIPTION = "conversation.item.input_audio_transcription"


def encoded(samples, codec="pcm_s16le", rate=24000):
    """From 16 kHz to what goes on the wire."""
    context = av.CodecContext.create(codec, "w")
    context.sample_rate, context.layout, context.format = rate, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.int16)[None], "s16", "mono")
    frame.sample_rate = 16000
    return b"".join(map(bytes, [*context.encode(frame), *context.encode(None)]))


def with_pause(samples, seconds=1.0):
    return np.concatenate([samples, np.zeros(int(16000 * seconds), np.int16)])


def pieces(audio, size=4801):
    """By default they end in the middle of a sample."""
    return [base64.b64encode(audio[at : at + size]).decode() for at in range(0, len(audio), size)]


def say(connection, audio):
    for piece in pieces(audio):
        connection.input_audio_buffer.append(audio=piece)


def settings(**fields):
    return {"type": "transcription", "audio": {"input": fields}}


def events_until(connection, *ends):
    events = [connection.recv()]
    while not events[-1].type.endswith((*ends, "error")):
        events.append(connection.recv())
    return events


def all_turns(connection):
    """The events of all that has been sent. The answer to a `clear` shows when the server has come so far."""
    connection.input_audio_buffer.clear()
    events = events_until(connection, "cleared")
    while len(of_type(events, "item.done")) < len(of_type(events, "committed")):
        events += events_until(connection, "item.done")
    return events


def of_type(events, end):
    return [event for event in events if event.type.endswith(end)]


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_errors(expected, heard):
    row = list(range(len(heard) + 1))
    for index, word in enumerate(expected, 1):
        before, row = row, [index]
        for at, other in enumerate(heard):
            row.append(min(before[at] + (word != other), before[at + 1] + 1, row[-1] + 1))
    return row[-1]
