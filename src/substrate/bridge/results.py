"""What a destination gets: how a request ended, its caller's metadata, and its answer. Never its input."""

import io
import wave
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from substrate.backends.arrays import as_json
from substrate.core.classification import Classification
from substrate.core.embedding import Vectors, rank
from substrate.core.generation import Delta, join_deltas
from substrate.core.speaking import Spoken
from substrate.core.tensors import Tensor
from substrate.core.traces import Trace
from substrate.core.transcription import Heard

# Receivers rely on these, so a new field of a trace is not sent by itself.
_FACTS = (
    *("tenant", "model", "version", "kind", "node", "outcome", "error", "on_time"),
    *("budget_ms", "latency_ms", "input_tokens", "output_tokens"),
)
_MAX_SOUND_BYTES = 2**19  # 12 s of a usual voice. In base64, it fits the 1 MB that many receivers take


def encode_result(id: str, trace: Trace, metadata: Mapping[str, Any], events: Sequence[Any]) -> bytes:
    """In the envelope that Standard Webhooks recommends."""
    data = {"request_id": trace.id} | {name: getattr(trace, name) for name in _FACTS}
    answer = _ANSWERS[trace.kind or ""](events) if trace.outcome == "answered" else None
    head = {"id": id, "type": f"request.{trace.outcome}", "timestamp": datetime.fromtimestamp(trace.time, UTC)}
    return msgspec.json.encode(head | {"data": data | {"metadata": metadata, "result": answer}})


def _choices(deltas: Sequence[Delta]) -> object:
    def choice(whole: Delta) -> object:
        calls = [{"id": each.id, "name": each.name, "arguments": each.arguments} for each in whole.calls]
        more = {name: value for name, value in (("reasoning", whole.reasoning), ("tool_calls", calls)) if value}
        return {"index": whole.choice, "text": whole.text, "finish_reason": whole.finish_reason} | more

    return {"choices": list(map(choice, join_deltas(deltas)))}


def _embeddings(parts: Sequence[Vectors]) -> object:
    """Row by row, so that the event loop gets its turns."""
    rows = (row.cast("f").tolist() for part in parts for row in part.rows())
    return {"embeddings": [msgspec.Raw(msgspec.json.encode(row)) for row in rows]}


def _classifications(parts: Sequence[Sequence[Classification]]) -> object:
    """Row by row too."""

    def row(index: int, result: Classification) -> object:
        fields = {name: value for name, value in msgspec.to_builtins(result).items() if name != "entities"}
        return {"index": index} | fields | ({} if result.entities is None else {"entities": result.entities})

    rows = enumerate(result for part in parts for result in part)
    return {"data": [msgspec.Raw(msgspec.json.encode(row(*each))) for each in rows]}


def _transcript(pieces: Sequence[Heard]) -> object:
    segments = [{"start_s": x.start_s, "end_s": x.end_s, "text": x.text} for piece in pieces for x in piece.segments]
    text, last = "".join(piece.text for piece in pieces), pieces[-1]
    words = {"words": [word for piece in pieces for word in piece.words]} if any(x.words for x in pieces) else {}
    return {"text": text, "language": last.language, "duration_s": last.duration_s, "segments": segments} | words


def _sound(pieces: Sequence[Spoken]) -> object:
    size, rate, file = sum(len(piece.samples) for piece in pieces), pieces[0].sample_rate if pieces else None, None
    if rate and size <= _MAX_SOUND_BYTES:
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, rate, 0, "NONE", ""))
            writer.writeframes(b"".join(piece.samples for piece in pieces))
    return {"duration_s": round(size / 2 / (rate or 1), 3), "sample_rate": rate, "audio": file and file.getvalue()}


def _outputs(events: Sequence[Sequence[Tensor]]) -> object:
    return {"outputs": [msgspec.to_builtins(each.spec) | {"data": as_json(each)} for each in events[0]]}


_ANSWERS: dict[str, Callable[[Sequence[Any]], object]] = {
    "generate": _choices,
    "embed": _embeddings,
    "rerank": lambda parts: {"results": rank(parts)},
    "classify": _classifications,
    "transcribe": _transcript,
    "speak": _sound,
    "detect": lambda events: {"objects": events[0]},
    "segment": lambda events: {"masks": events[0]},
    "depth": lambda events: events[0],
    "act": lambda events: {"actions": events[0]},
    "infer": _outputs,
    "tokenize": lambda events: {"count": len(events[0].tokens)},  # the tokens would spell the input
}
