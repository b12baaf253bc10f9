"""Reads a multipart form into memory. aiohttp's own reader would write an upload to the disk."""

import io
import warnings
from dataclasses import dataclass, field
from email.message import Message
from email.utils import collapse_rfc2231_value

from aiohttp import BodyPartReader, MultipartReader, web
from aiohttp.http import HttpProcessingError

from substrate.api.http.context import CALL
from substrate.core.errors import RequestError
from substrate.ipc.turns import PIECE_BYTES, take_turn

MAX_FORM_BYTES = 256 * 2**20
_MAX_PARTS = 100
_MAX_LINES = 1000
_MAX_FIELD_BYTES = 2**20

# These would put the name of a caller's file in the log.
warnings.filterwarnings("ignore", module=r"aiohttp\.multipart")


@dataclass
class Form:
    file: bytes | None = None
    fields: dict[str, str | list[str]] = field(default_factory=dict)  # one whose name ends in [] is a list


class _Reader(MultipartReader):
    """aiohttp's own reads any number of lines before the first part, one by one."""

    _lines = 0

    async def _readline(self) -> bytes:
        self._lines += 1
        if self._lines > _MAX_LINES:
            raise RequestError(f"the form has over {_MAX_LINES:,} lines outside its parts")
        return await super()._readline()


async def read_form(http: web.Request) -> Form:
    if http.content_type != "multipart/form-data":
        raise RequestError("send a multipart/form-data body, as `curl -F model=NAME -F file=@speech.wav` does")
    if (http.content_length or 0) > MAX_FORM_BYTES:
        raise _too_large("the body", MAX_FORM_BYTES)
    form, parts = Form(), 0
    try:
        async for part in _Reader(http.headers, http.content):
            if (
                not isinstance(part, BodyPartReader)
                or not (name := _name_of(part))
                or (parts := parts + 1) > _MAX_PARTS
            ):
                raise RequestError(f"a form takes up to {_MAX_PARTS} parts, each with a name")
            if name != "file":
                _add_field(form, name, (await _read(http, part, _MAX_FIELD_BYTES)).decode())
            elif form.file is None:
                form.file = await _read(http, part, MAX_FORM_BYTES)
            else:
                raise RequestError("send one file in each request", param="file")
    except UnicodeError:
        raise RequestError("a field of the form is not UTF-8 text") from None
    except (ValueError, TypeError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError("the multipart form is damaged or cut short") from None
    return form


def _name_of(part: BodyPartReader) -> str:
    """aiohttp's own parser gives up on a part whose file has two semicolons in its name."""
    (headers := Message())["Content-Disposition"] = part.headers.get("Content-Disposition", "")
    return collapse_rfc2231_value(headers.get_param("name", "", "Content-Disposition"))


def _add_field(form: Form, name: str, value: str) -> None:
    if name.endswith("[]"):
        earlier = form.fields.get(name[:-2])
        form.fields[name[:-2]] = [*earlier, value] if isinstance(earlier, list) else [value]
    elif value:  # a form has no null, and an empty box means the default
        form.fields[name] = value


async def _read(http: web.Request, part: BodyPartReader, limit: int) -> bytes:
    content = io.BytesIO()
    while not part.at_eof():
        http[CALL].hold_bytes(content.write(await part.read_chunk(PIECE_BYTES)))
        if content.tell() >= PIECE_BYTES:
            await take_turn()
        if http.content.total_bytes > MAX_FORM_BYTES:  # its length may not have been announced
            raise _too_large("the body", MAX_FORM_BYTES)
        if content.tell() > limit:
            raise _too_large("a part of the form", limit)
    return content.getvalue()


def _too_large(what: str, limit: int) -> RequestError:
    return RequestError(f"{what} is larger than {limit // 2**20} MiB", status=413, code="request_too_large")
