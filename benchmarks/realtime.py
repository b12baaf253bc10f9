"""Recordings at speaking pace into /v1/realtime: the final text's delay, and how many speakers fit beside chat.

python -m benchmarks.realtime [--model openai/whisper-base] [--budget-ms 1500,3000] [--seconds 45] [--recordings 10]

A delay counts from the end of the recording's speech, as the detector finds it, so it includes the pause.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from statistics import median

import numpy as np
import openai
from websockets.exceptions import InvalidStatus

from benchmarks import servers
from benchmarks.command import parser_for
from substrate.cli.output import print_table
from substrate.tasks.transcribe.turns import VadSettings
from tests.support.media import CARDS, READINGS, samples_of
from tests.support.speakers import encoded, pieces, with_pause

PIECE_S, PAUSE_MS, CHATS = 0.02, VadSettings().silence_duration_ms, 4
MOST_SPEAKERS = 100
RECORDINGS = [path for pair in zip(READINGS, CARDS, strict=True) for path in pair]


async def speak(connection, audio):
    """For each turn: its last event, and the milliseconds from the end of its speech to that."""
    stopped_s, turns, began_s = {}, [], time.monotonic()

    async def send():
        for index, piece in enumerate(pieces(audio, int(48000 * PIECE_S)), 1):
            await asyncio.sleep(began_s + index * PIECE_S - time.monotonic())
            await connection.input_audio_buffer.append(audio=piece)
        await connection.input_audio_buffer.clear()

    sending, is_sent = asyncio.create_task(send()), False
    async for event in connection:
        if event.type.endswith("speech_stopped"):
            stopped_s[event.item_id] = began_s + (event.audio_end_ms - PAUSE_MS) / 1000
        elif event.type.endswith(("completed", "failed")):
            turns.append((event, 1000 * (time.monotonic() - stopped_s.pop(event.item_id))))
        assert event.type != "error", event
        if (is_sent := is_sent or event.type.endswith("cleared")) and not stopped_s:
            break
    await sending
    return turns


async def delays(stock, count):
    rows = []
    for path in RECORDINGS[:count]:
        files_ms = []
        for _ in range(3):
            began_s = time.monotonic()
            await stock.audio.transcriptions.create(model="speech", file=path)
            files_ms.append(1000 * (time.monotonic() - began_s))
        async with stock.realtime.connect(model="speech") as connection:
            *_, (_, delay_ms) = await speak(connection, encoded(with_pause(samples_of(path), 0.8)))
        limit_ms = PAUSE_MS + 1.2 * median(files_ms)
        figures = {"file ms": median(files_ms), "delay ms": delay_ms, "pause + 1.2 files": limit_ms}
        rows.append({"recording": path.stem[-4:]} | {name: round(ms) for name, ms in figures.items()})
    print_table(rows)


def monologue(seconds, seed):
    draw = random.Random(seed)
    parts = [np.zeros(draw.randrange(4 * 16000), np.int16)]
    while sum(map(len, parts)) < 16000 * seconds:
        parts.append(with_pause(samples_of(draw.choice(RECORDINGS)), draw.uniform(0.8, 2.5)))
    return encoded(np.concatenate(parts))


async def crowd(stock, budget_ms, seconds):
    """As many speakers as are let in, beside chat without a budget."""
    tokens = 0

    async def chat():
        nonlocal tokens
        for number in itertools.count():
            messages = [{"role": "user", "content": f"Tell story number {number} about a river."}]
            reply = await stock.chat.completions.create(model="chat", messages=messages, max_tokens=64)
            tokens += reply.usage.completion_tokens

    chats = [asyncio.create_task(chat()) for _ in range(CHATS)]
    await asyncio.sleep(2)
    async with contextlib.AsyncExitStack() as stack:
        speakers = []
        with contextlib.suppress(InvalidStatus):
            while len(speakers) < MOST_SPEAKERS:
                opening = stock.realtime.connect(model="speech", extra_query={"budget_ms": str(budget_ms)})
                speakers.append(await stack.enter_async_context(opening))
        talks, tokens, began_s = [monologue(seconds, seed) for seed in range(len(speakers))], 0, time.monotonic()
        turns = [turn for each in await asyncio.gather(*map(speak, speakers, talks)) for turn in each]
    for task in chats:
        task.cancel()
    codes = Counter(event.error.code if event.type.endswith("failed") else "" for event, _ in turns)
    accepted = len(turns) - codes["budget_unmeetable"]
    on_time = sum(event.type.endswith("completed") and ms <= PAUSE_MS + budget_ms for event, ms in turns)
    return {
        "budget ms": budget_ms,
        "speakers": len(speakers),
        "turns": len(turns),
        "refused": codes["budget_unmeetable"],
        "accepted on time": f"{on_time} of {accepted}",
        "chat tokens/s": round(tokens / (time.monotonic() - began_s)),
    }


async def measure(server, options):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=servers.KEY, max_retries=0) as stock:
        await delays(stock, options.recordings)
        print_table([await crowd(stock, int(ms), options.seconds) for ms in options.budget_ms.split(",")])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--budget-ms", default="1500,3000")
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--recordings", type=int, default=len(RECORDINGS))
    options = parser.parse_args()
    print(servers.hardware())
    with servers.substrate({"speech": options.model, "chat": servers.SMALL}) as server:
        asyncio.run(measure(server, options))


if __name__ == "__main__":
    main()
