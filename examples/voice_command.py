"""Takes each spoken instruction to a JSON intent, and answers aloud. Every step has a budget and a fallback.

.venv/bin/substrate serve speech=openai/whisper-base chat=HuggingFaceTB/SmolLM2-360M-Instruct \\
    voice=rhasspy/piper-voices:en_US-ljspeech-medium --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/voice_command.py INSTRUCTION.wav REPLY.wav

The recording stands in for a microphone, and has one channel of 16 bits. REPLY.wav stands in for a loudspeaker.
A chat model this small mistakes some sentences, so do not let it drive a machine.
"""

import json
import sys
import time
import wave

from substrate import Client

RULES = "Turn each instruction for a conveyor belt into JSON."
SHOWN = {
    "What is for lunch?": "unknown",
    "Start it up.": "start",
    "Stop the line.": "stop",
    "Make it go faster.": "faster",
    "That is too fast.": "slower",
    "Switch it off, please.": "stop",
}
REPLIES = {
    "start": "Starting the belt.",
    "stop": "Stopping the belt.",
    "faster": "Speeding up.",
    "slower": "Slowing down.",
    "unknown": "Please say that again.",
}
INTENT = {
    "type": "object",
    "properties": {"action": {"enum": list(REPLIES)}},
    "required": ["action"],
    "additionalProperties": False,
}
UNKNOWN = json.dumps({"action": "unknown"})
PCM_RATE = 24_000
BEEP = (b"\x00\x10" * 15 + b"\x00\xf0" * 15) * 200  # 800 Hz for a quarter of a second


def microphone(recording):
    while chunk := recording.readframes(recording.getframerate() // 10):
        time.sleep(0.1)
        yield chunk


def intent_of(client, words):
    messages = [{"role": "system", "content": RULES}]
    for said, action in SHOWN.items():
        messages += [
            {"role": "user", "content": said},
            {"role": "assistant", "content": json.dumps({"action": action})},
        ]
    return client.generate(
        "chat",
        [*messages, {"role": "user", "content": words}],
        response_format={"type": "json_schema", "json_schema": {"name": "intent", "schema": INTENT}},
        temperature=0,
        max_tokens=16,
        budget_ms=4000,
        fallback=lambda: UNKNOWN,
    )


if len(sys.argv) != 3:
    sys.exit(__doc__)

with Client() as client, wave.open(sys.argv[1]) as recording, wave.open(sys.argv[2], "wb") as loudspeaker:
    loudspeaker.setparams((1, 2, PCM_RATE, 0, "NONE", ""))
    if (recording.getnchannels(), recording.getsampwidth()) != (1, 2):
        sys.exit(f"{sys.argv[1]} must have one channel of 16 bits")
    audio, rate = microphone(recording), recording.getframerate()
    for heard in client.listen("speech", audio, sample_rate=rate, language="en", budget_ms=4000, fallback=lambda: ""):
        if not heard.is_final:
            continue
        intent = json.loads(intent_of(client, heard.text) if heard.text else UNKNOWN)
        reply = REPLIES[intent["action"]]
        print(f"Heard: {heard.text or heard.error or 'nothing'}\nIntent: {json.dumps(intent)}\nReply: {reply}")
        for sound in client.speak_stream("voice", reply, response_format="pcm", budget_ms=1500, fallback=lambda: BEEP):
            loudspeaker.writeframes(sound)
