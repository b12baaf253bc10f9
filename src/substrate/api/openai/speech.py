"""/v1/audio/speech"""

import base64
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from substrate.api.calls import CallParameters, Refused, check_supported
from substrate.api.http.bodies import read_call
from substrate.api.http.context import GATE, has_hung_up
from substrate.api.http.events import DONE, UNBUFFERED, encode_events
from substrate.api.http.replies import error_body
from substrate.core.clock import now_ms
from substrate.core.errors import RequestError
from substrate.core.faults import as_error
from substrate.core.speaking import MAX_CHARACTERS, SpeakRequest, Spoken
from substrate.frontend.call import Call
from substrate.registry.defaults import Speed, VoiceName
from substrate.tasks.resources import in_background
from substrate.tasks.speak.sound import ENCODINGS, Format, SoundWriter

_PIECES_AT_ONCE = 8  # for each trip to a thread


class CustomVoice(Struct):
    id: VoiceName


class SpeechParameters(CallParameters, kw_only=True):
    input: Annotated[str, Meta(description=f"At most {MAX_CHARACTERS:,} characters of plain text.")]
    voice: VoiceName | CustomVoice | None = None
    speed: Speed | None = None
    response_format: Format | None = None
    stream_format: Literal["audio", "sse"] | None = None
    instructions: Refused = None
    token_budget_ms: Refused = None

    def to_request(self) -> SpeakRequest:
        check_supported(self, {"instructions": ("",), "token_budget_ms": ()})
        voice = self.voice.id if isinstance(self.voice, CustomVoice) else self.voice
        return SpeakRequest(self.model, self.input, voice, self.speed or 1.0)


class SpeechDelta(Struct, tag="speech.audio.delta"):
    audio: Annotated[str, Meta(description="The file's next bytes, in base64.")]


class SpeechUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int


class SpeechDone(Struct, tag="speech.audio.done"):
    usage: SpeechUsage


async def create(http: web.Request, call: Call[Any]) -> web.StreamResponse:
    body, request = await read_call(http, call, SpeechParameters)
    if (budget := call.read_budget(body.budget_ms, streamed=True)).token_budget_ms:
        message = "speech is paced by its own sound; leave out the token budget"
        raise RequestError(message, code="unsupported_parameter", param="token_budget_ms")
    format, as_events = body.response_format or "mp3", body.stream_format == "sse"
    parts = _encoded(await http.app[GATE].infer(call, request, budget), format)
    part: bytes | None = await anext(parts)  # until then, an error can still be a status
    media_type = "text/event-stream" if as_events else ENCODINGS[format].media_type
    await (response := web.StreamResponse(headers=UNBUFFERED | {"Content-Type": media_type})).prepare(http)
    try:
        while part is not None:
            if has_hung_up(http):
                raise ConnectionError
            call.note_sent()
            if part:
                await response.write(
                    encode_events([SpeechDelta(base64.b64encode(part).decode())]) if as_events else part
                )
            part = await anext(parts, None)
        read, said = call.usage.input_tokens, call.usage.output_tokens
        ending = encode_events([SpeechDone(SpeechUsage(read, said, read + said))]) + DONE
    except ConnectionError:  # nobody is left to be told
        raise
    except Exception as fault:
        call.error = as_error(fault)
        ending = encode_events([error_body(call.error)])
        if not as_events and http.transport:  # a file has no room for an error, and must not look whole
            http.transport.close()
            return response
    await response.write_eof(ending if as_events else b"")
    return response


async def _encoded(answer: Call[Spoken], format: Format) -> AsyncIterator[bytes]:
    """The file, in parts. The first piece goes alone, so that playing can begin while the rest is encoded."""
    writer = await in_background(SoundWriter, format)  # while the first sentence is being made
    count, sound_ends_ms, asked_ms = 1, 0.0, now_ms()
    async for pieces in answer:
        answer.fell_behind |= asked_ms < sound_ends_ms < now_ms()  # the sound ran out, and not for a slow reader
        sound_ends_ms = max(sound_ends_ms, now_ms()) + sum(piece.duration_ms for piece in pieces)
        while pieces:
            yield await in_background(writer.write, pieces[:count])
            pieces, count = pieces[count:], _PIECES_AT_ONCE
        asked_ms = now_ms()
    yield await in_background(writer.end)
