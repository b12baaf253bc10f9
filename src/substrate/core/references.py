"""How a model on Hugging Face is named: `ID[@REVISION][:PICK]`, or the address of one of its pages."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit

from substrate.core.errors import SetupError

_REVISION = r"\w[\w.+/-]*"
_REFERENCE = re.compile(rf"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@({_REVISION}))?(?::([^:@]+))?(?:@({_REVISION}))?", re.ASCII)
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co(?:/(?!api/)|$)", re.IGNORECASE)
_PAGE = re.compile(
    r"(?P<id>[^/]+(?:/(?!tree/|blob/|resolve/)[^/]+)?)"
    r"(?:/(?:tree|blob|resolve|raw|commit|commits)/(?P<revision>refs/[^/]+/[^/]+|[^/]+)(?:/(?P<file>.+))?"
    r"|/discussions/(?P<request>\d+)(?:/files)?|/discussions)?"
)
_NO_MODELS = "datasets", "spaces", "collections", "docs", "blog", "papers", "models"
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Reference:
    id: str
    revision: str | None = None
    pick: str | None = None  # one of its GGUF or ONNX files

    @staticmethod
    def parse(text: str) -> "Reference | None":
        if not (parts := _REFERENCE.fullmatch(text)) or ".." in text or (parts[2] and parts[4]):
            return None
        return Reference(parts[1], parts[2] or parts[4], parts[3])

    def __str__(self) -> str:
        return self.id + (f"@{self.revision}" if self.revision else "") + (f":{self.pick}" if self.pick else "")

    @property
    def commit(self) -> str | None:
        return self.revision if _COMMIT.fullmatch(self.revision or "") else None


def is_address(source: str) -> bool:
    return bool(_ADDRESS.match(source.strip()))


def without_address(source: str) -> str:
    """The reference that an address stands for. Any other source stays as it is."""
    if not is_address(source):
        return source
    url = urlsplit("//huggingface.co/" + _ADDRESS.sub("", source.strip(), count=1))
    if (page := _PAGE.fullmatch(path := unquote(url.path).strip("/"))) and path.partition("/")[0] not in _NO_MODELS:
        revision = f"refs/pr/{page['request']}" if page["request"] else page["revision"]
        file = page["file"] or parse_qs(url.query).get("show_file_info", [""])[0]
        pick = file if file.lower().endswith((".gguf", ".onnx")) else None
        if reference := Reference.parse(str(Reference(page["id"], None if revision == "main" else revision, pick))):
            return str(reference)
    raise SetupError(
        f"{source[:300]} is not a model's page, like huggingface.co/HuggingFaceTB/SmolLM2-135M", param="source"
    )
