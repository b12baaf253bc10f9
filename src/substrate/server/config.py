"""Reads the configuration file. Its keys are the flags of `substrate serve`, and a table of models."""

import difflib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.node.listing import Listing

S = TypeVar("S", bound=msgspec.Struct)

_MAX_BYTES = 4 * 2**20


class Options(msgspec.Struct, frozen=True):
    """None is what nobody has set."""

    host: str | None = None
    port: int | None = None
    grpc_port: int | None = None
    data_dir: str | None = None
    threads: int | None = None
    weights: WeightFormat | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None
    speculation: Literal["on", "off"] | None = None
    memory: str | int | None = None
    node: str | None = None
    trace_age: str | None = None
    trace_size: str | int | None = None
    image_host: list[str] | str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    trusted_proxy: list[str] | str | None = None
    grid: list[str] | str | None = None
    region: str | None = None
    advertise: str | None = None
    dedicated_to: str | None = None
    grid_ca: str | None = None


def read_config(path: Path) -> tuple[Options, dict[str, Listing]]:
    """A path in it counts from the file's own folder."""
    table = _read_table(path)
    try:
        if not isinstance(models := table.pop("models", {}), dict):
            raise SetupError("models: write each model as a table, [models.NAME]")
        options = _convert(table, Options, "")
        for key in ("data_dir", "tls_cert", "tls_key", "tls_client_ca", "grid_ca"):
            if given := getattr(options, key):
                whole = str(path.parent / os.path.expanduser(given))  # noqa: PTH111
                options = msgspec.structs.replace(options, **{key: whole})
        listings = {name: _listing(name, given, path.parent) for name, given in models.items()}
    except SetupError as error:
        raise SetupError(f"{path}: {error.message}") from None
    return options, listings


def _read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise SetupError(f"{path} is larger than {_MAX_BYTES // 2**20} MiB")
        return tomllib.loads(text := data.decode("utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as that") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_where(text, str(error))}") from None


def _where(text: str, message: str) -> str:
    """The key on the line that the parser names. Never its value, which may be a secret."""
    lines, found = text.split("\n"), re.search(r"at line (\d+)", message)
    if "\xa0" in (written := lines[int(found[1]) - 1 if found else -1]):
        return "; that line has a no-break space, as text copied from a page may"
    if not (line := re.match(r"\s*([\w.-]{1,100})\s*([=:])(.*)", written)):
        return ""
    if line[2] == ":":
        return f", in {line[1]}; write = after a key"
    if "verwrite" in message:
        return f", in {line[1]}; it is given twice"
    return f", in {line[1]}; " + (
        "text with a \\ goes in 'single quotes'" if "\\" in line[3] else "text goes in straight quotes"
    )


def key_of_model(name: str) -> str:
    return (
        f"models.{name}"
        if re.fullmatch(r"[\w-]+", name, re.ASCII)
        else f"models.{json.dumps(name, ensure_ascii=False)}"
    )


def _listing(name: str, given: object, folder: Path) -> Listing:
    key = key_of_model(name)
    table = {"source": given} if isinstance(given, str) else given
    if not name or not isinstance(table, dict):
        raise SetupError(f"{key}: a model has a name, and is a table with a source")
    if inner := next((inner for inner, value in table.items() if isinstance(value, dict)), None):
        raise SetupError(f'{key}.{inner}: a name with a dot goes in quotes, as in [models."{name}.{inner}"]')
    listing = _convert(table, Listing, f"{key}.")
    try:
        return listing.checked(folder)
    except SetupError as error:
        raise SetupError(f"{key}.{error.param}: {error.message.removeprefix(f'{error.param}: ')}") from None


def _convert(table: dict[str, Any], shape: type[S], prefix: str) -> S:
    """Key by key, so that an error can name its own. A key may have dashes, as its flag does."""
    fields, values = {field.name: field for field in msgspec.structs.fields(shape)}, dict[str, Any]()
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in fields:
            raise SetupError(f"{prefix}{key[:100]}: there is no such key; {_advice(name, list(fields), prefix)}")
        if name in values:
            raise SetupError(f"{prefix}{key}: it is given twice, with dashes and without")
        try:
            values[name] = msgspec.convert(value, fields[name].type, strict=False)
        except msgspec.ValidationError as error:
            choices = [x for each in get_args(fields[name].type) if get_origin(each) is Literal for x in get_args(each)]
            fault = f"it takes {', '.join(choices)}" if choices else str(error).replace(" | null", "").lower()
            raise SetupError(f"{prefix}{key}: {fault}") from None
    for name, field in fields.items():
        if field.required and name not in values:
            raise SetupError(f"{prefix}{name}: it is missing")
    return shape(**values)


def _advice(name: str, known: list[str], prefix: str) -> str:
    if prefix and name in Options.__struct_fields__:
        return "the server's own keys go at the top of the file, before the first table"
    close = difflib.get_close_matches(name.lower(), known if prefix else [*known, "models"], 1)
    return f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
