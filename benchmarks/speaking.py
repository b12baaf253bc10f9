"""Time to the first sound, against Piper's own package; and whether playback stalls while chat fills the processor."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median

import httpx

from benchmarks import servers
from benchmarks.command import parser_for
from substrate.models.sources import file_of, pin

VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
SENTENCES = [
    "The second belt has stopped.",
    "Please bring a new box of labels to the packing station near the north door.",
    "When the forklift has left the aisle, open the gate, see that nobody stands behind it, and start the line again.",
]
AUTHORIZED = {"Authorization": f"Bearer {servers.KEY}"}
PCM_BYTES_PER_MS = 48
HEADER_BYTES = 1024  # a reply has sound once it is longer than this
PAUSE_S = 0.1  # Piper's threads spin for a while after a run


def speak(connection, text, **fields):
    """Yields the milliseconds since asking at which each part of the sound came, with its size; none if refused."""
    body, started = json.dumps({"model": "voice", "input": text, **fields}), time.perf_counter()
    connection.request("POST", "/v1/audio/speech", body, AUTHORIZED)
    with connection.getresponse() as response:
        if response.status != 200:
            assert json.load(response)["error"]["code"].startswith("budget_")
            return
        while part := response.read1():
            yield 1000 * (time.perf_counter() - started), len(part)


def first_sound_ms(parts):
    size = 0
    return next(at_ms for at_ms, length in list(parts) if (size := size + length) > HEADER_BYTES)


def stalled_ms(parts):
    """For a player that starts at the first byte."""
    ends_ms, stalled = parts[0][0], 0.0
    for at_ms, length in parts:
        stalled += max(at_ms - ends_ms, 0)
        ends_ms = max(ends_ms, at_ms) + length / PCM_BYTES_PER_MS
    return stalled


def compare(connection, voice, rounds):
    command = [sys.executable, Path(__file__).with_name("peers") / "piper_voice.py", file_of(pin(voice))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as piper:

        def peer(text):
            print(text, file=piper.stdin, flush=True)
            return float(piper.stdout.readline())

        def ours(format):
            return lambda text: first_sound_ms(speak(connection, text, response_format=format))

        ways = {"Piper": peer, "pcm": ours("pcm"), "mp3": ours("mp3")}
        print("| words in the first sentence | Piper, ms | pcm, ms | mp3, ms |\n|---|---|---|---|")
        for sentence in SENTENCES:
            times = {name: [] for name in ways}
            for _ in range(rounds + 1):
                for name, way in ways.items():
                    times[name].append(way(f"{sentence} Thank you."))
                    time.sleep(PAUSE_S)
            theirs, *others = (median(each[1:]) for each in times.values())
            cells = (f"{ms:.0f} ({ms / theirs - 1:+.0%})" for ms in others)
            print(f"| {len(sentence.split())} | {theirs:.0f} | {' | '.join(cells)} |")


@contextlib.contextmanager
def chatting(server, count=8):
    """Gives a list with the tokens of each answer so far."""
    stop, tokens = threading.Event(), []

    def chat():
        body = {"model": "chat", "prompt": "Once upon a time", "max_tokens": 32, "ignore_eos": True}
        with httpx.Client(base_url=server.url, headers=AUTHORIZED, timeout=60) as client:
            while not stop.is_set():
                reply = client.post("/v1/completions", json=body).raise_for_status()
                tokens.append(reply.json()["usage"]["completion_tokens"])

    threads = [threading.Thread(target=chat) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield tokens
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def beside_chat(server, connection, budget_ms, seconds):
    text, replies = " ".join(SENTENCES * 2), []
    with chatting(server) as tokens:
        time.sleep(1)
        started, before = time.monotonic(), sum(tokens)
        while time.monotonic() < started + seconds:
            replies.append(list(speak(connection, text, response_format="pcm", budget_ms=budget_ms)))
            time.sleep(PAUSE_S)
        rate = (sum(tokens) - before) / (time.monotonic() - started)
    spoken = list(filter(None, replies))
    first, stalls = max((x[0][0] for x in spoken), default=0), list(map(stalled_ms, spoken))
    cells = budget_ms, f"{len(spoken)} of {len(replies)}", f"{first:.0f}", sum(map(bool, stalls)), f"{sum(stalls):.0f}"
    print(f"| {' | '.join(map(str, cells))} | {rate:.0f} |")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("voice", nargs="?", default=VOICE)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--budget-ms", type=float, default=1000)
    parser.add_argument("--seconds", type=float, default=20, help="beside chat; a text that has begun is finished")
    options = parser.parse_args()
    print(servers.hardware())
    with servers.substrate({"voice": options.voice, "chat": servers.SMALL}, weights=None) as server:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        compare(connection, options.voice, options.rounds)
        print("\n| budget, ms | spoken | latest first sound, ms | that stalled | stalls, ms | chat, tokens/s |")
        print("|---|---|---|---|---|---|")
        for budget_ms in (options.budget_ms, None):
            beside_chat(server, connection, budget_ms, options.seconds / (1 if budget_ms else 2))


if __name__ == "__main__":
    main()
