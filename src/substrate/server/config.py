"""The configuration file's keys: the flags of `substrate serve`, and a table of models."""

import difflib
import json
import re
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.registry.defaults import Defaults
from substrate.registry.listing import Listing
from substrate.server import checks
from substrate.server.toml_file import read_toml

S = TypeVar("S", bound=msgspec.Struct)


class Options(msgspec.Struct, frozen=True):
    """None is what nobody has set."""

    host: str | None = None
    port: int | None = None
    grpc_port: int | None = None
    data_dir: str | None = None
    threads: int | None = None
    weights: WeightFormat | None = None
    device: list[str] | str | None = None
    speculation: bool | None = None
    memory: str | int | None = None
    node: str | None = None
    trace_age: str | None = None
    trace_size: str | int | None = None
    image_hosts: list[str] | str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    trusted_proxies: list[str] | str | None = None
    grid: list[str] | str | None = None
    region: str | None = None
    advertise: str | None = None
    dedicated_to: str | None = None
    grid_ca: str | None = None


def read_config(path: Path) -> tuple[Options, dict[str, Listing]]:
    table = read_toml(path)
    try:
        if not isinstance(models := table.pop("models", {}), dict):
            raise SetupError("models: write each model as a table, [models.NAME]")
        options = _convert(table, Options, "")
        return options, {name: _listing(name, given, path.parent) for name, given in models.items()}
    except SetupError as error:
        raise SetupError(f"{path}: {error.message}") from None


def key_of_model(name: str) -> str:
    is_bare = re.fullmatch(r"[\w-]+", name, re.ASCII)
    return f"models.{name if is_bare else json.dumps(name, ensure_ascii=False)}"


def _listing(name: str, given: object, folder: Path) -> Listing:
    key = key_of_model(name)
    table = {"source": given} if isinstance(given, str) else given
    if not name or not isinstance(table, dict):
        raise SetupError(f"{key}: a model has a name, and is a table with a source")
    if name in Listing.__struct_fields__ and isinstance(given, str):
        raise SetupError(f"{key}: this goes in a model's own table, [models.NAME]")
    if inner := next(
        (inner for inner, value in table.items() if isinstance(value, dict) and inner != "defaults"), None
    ):
        raise SetupError(f'{key}.{inner}: a name with a dot goes in quotes, as in [models."{name}.{inner}"]')
    listing = _convert(table, Listing, f"{key}.")
    try:
        checks.model_name(name)
        return listing.checked(folder)
    except ValueError as error:
        raise SetupError(f"{key}: {error}") from None
    except SetupError as error:
        raise SetupError(f"{key}.{error.param}: {error.message.removeprefix(f'{error.param}: ')}") from None


def _convert(table: dict[str, Any], shape: type[S], prefix: str) -> S:
    """Key by key, so that an error can name its own. A key may have dashes, as its flag does."""
    fields, values = {field.name: field for field in msgspec.structs.fields(shape)}, dict[str, Any]()
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in fields:
            raise SetupError(f"{prefix}{key[:100]}: there is no such key; {_advice(name, value, list(fields), prefix)}")
        if name in values:
            raise SetupError(f"{prefix}{key}: it is given twice, with dashes and without")
        if name == "defaults":
            if not isinstance(value, dict):
                raise SetupError(f"{prefix}{key}: it takes a table, like {{temperature = 0.3}}")
            values[name] = _convert(value, Defaults, f"{prefix}{key}.")
            continue
        try:
            values[name] = msgspec.convert(value, fields[name].type, strict=False)
        except msgspec.ValidationError as error:
            fault = str(error) if shape is Defaults else f"it takes {_wanted(fields[name].type, value)}"
            raise SetupError(f"{prefix}{key}: {fault}") from None
    for name, field in fields.items():
        if field.required and name not in values:
            raise SetupError(f"{prefix}{name}: it is missing")
    return shape(**values)


def _wanted(kind: Any, given: object) -> str:
    """What a key that takes text was given is not quoted, since it may be a secret."""
    kinds = get_args(kind) or (kind,)
    if str in kinds:
        return "text in quotes" + (", or a [list] of such" if list[str] in kinds else "")
    choices = [choice for each in kinds if get_origin(each) is Literal for choice in get_args(each)]
    wanted = ", ".join(choices) or ("true or false" if bool in kinds else "a whole number")
    return f"{wanted}, and not {json.dumps(given, ensure_ascii=False, default=str)[:60]}"


def _advice(name: str, value: object, known: list[str], prefix: str) -> str:
    wraps_options = isinstance(value, dict) and value.keys() & Options.__struct_fields__  # as in [server]
    if name in Options.__struct_fields__ or wraps_options:
        return "the server's own keys go at the top of the file, before the first table"
    close = difflib.get_close_matches(name[:100].lower(), known if prefix else [*known, "models"], 1)
    return f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
