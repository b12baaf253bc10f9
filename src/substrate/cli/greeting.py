"""What `substrate serve` prints as it starts: its addresses, its key, and a request to try."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from urllib.parse import quote

from substrate.cli.progress import ProgressDisplay
from substrate.core.requests import ROUTES, Kind

_QUESTION = "What is a forklift for?"
_EXAMPLES: dict[Kind, dict[str, object]] = {
    "generate": {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 60},
    "embed": {"input": _QUESTION},
    "rerank": {"query": _QUESTION, "documents": ["It is nine o'clock.", "It lifts pallets."]},
}


class Greeting:
    progress = ProgressDisplay

    def __init__(self, show_key: bool) -> None:
        self._show_key = show_key
        self._url, self._key = "", "$SUBSTRATE_ADMIN_KEY"

    def listening(self, url: str, grpc_address: str, admin_key: str, key_is_new: bool) -> None:
        self._url = url
        print(f"Listening on {url}\ngRPC on {grpc_address}", flush=True)
        if key_is_new or self._show_key:
            self._key = admin_key
            print(f"Admin key: {admin_key}", flush=True)
        elif not os.environ.get("SUBSTRATE_ADMIN_KEY"):
            self._key = "KEY"
            print("The admin KEY is as before; --show-key prints it.", flush=True)

    def ready(self, kinds: Mapping[str, Kind], device: str) -> None:
        print(f"Ready at {self._url}/v1 with {', '.join(kinds) or 'no models'}, on {device}")
        if kinds:
            name, kind = next(iter(kinds.items()))
            path = f"/v2/models/{quote(name)}" if kind == "infer" else ROUTES[kind]
            path = f"/v1/models/{quote(name)}" if kind == "act" else path
            print(f'Try:\n  curl {self._url}{path} -H "Authorization: Bearer {self._key}" {_example(name, kind)}')
        sys.stdout.flush()


def _example(name: str, kind: Kind) -> str:
    """The rest of a line for curl."""
    if kind in ("detect", "segment"):
        start = json.dumps({"model": name} | ({"points": [[100, 100]]} if kind == "segment" else {}))[:-1]
        return f"""-d @<(printf '%s, "image": "%s"}}' {shlex.quote(start)} "$(base64 -w0 photo.jpg)")"""
    if kind == "transcribe":
        return shlex.join(["--form-string", f"model={name}", "-F", "file=@speech.wav"])
    return shlex.join(["-d", json.dumps({"model": name} | _EXAMPLES[kind])]) if kind in _EXAMPLES else ""
