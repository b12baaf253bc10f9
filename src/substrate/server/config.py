"""Reads the configuration file, whose keys are the flags of `substrate serve`, and tables of models and
of LeRobot's deployments."""

import difflib
import json
import re
import tomllib
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from substrate.api.lerobot.deployment import Deployment
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import SetupError
from substrate.registry.defaults import Defaults
from substrate.registry.listing import Listing
from substrate.server import checks

S = TypeVar("S", bound=msgspec.Struct)

_MAX_BYTES = 4 * 2**20
_DEEP_KEY = re.compile(r"""(\.[\w"' -]{1,100}){100}""")  # the parser's time and memory grow with the square of it

# The first pattern that the line's value matches gives the advice.
_MENDS = {
    r"(?i:true|false|yes|no|on|off)$": "write true or false, in lower case",
    r"[\d,. ]+$": "a number is digits alone, with no 0 in front",
    r'"[^"]*\\': "text with a \\ goes in 'single quotes'",
    r"""["'].*["']\s*,""": "several values go in [brackets]",
    r".*\s(;|//)": "a comment starts with #",
    r"$": "it needs a value",
    r"": "text goes in straight quotes",
}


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
    cache_size: str | int | None = None
    node: str | None = None
    trace_age: str | None = None
    trace_size: str | int | None = None
    trace_store: str | None = None
    image_hosts: list[str] | str | None = None
    cors_origins: list[str] | str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    trusted_proxies: list[str] | str | None = None
    grid: list[str] | str | None = None
    region: str | None = None
    advertise: str | None = None
    dedicated_to: str | None = None
    grid_ca: str | None = None


def read_config(path: Path) -> tuple[Options, dict[str, Listing], dict[str, Deployment]]:
    table = _read_toml(path)
    try:
        if not isinstance(models := table.pop("models", {}), dict):
            raise SetupError("models: write each model as a table, [models.NAME]")
        deployments = _deployments(table.pop("lerobot", {}))
        options = _convert(table, Options, "")
        return options, {name: _listing(name, given, path.parent) for name, given in models.items()}, deployments
    except SetupError as error:
        raise SetupError(f"{path}: {error.message}") from None


def key_of_model(name: str) -> str:
    is_bare = re.fullmatch(r"[\w-]+", name, re.ASCII)
    return f"models.{name if is_bare else json.dumps(name, ensure_ascii=False)}"


def _read_toml(path: Path) -> dict[str, Any]:
    """A person wrote it, so an error says how to mend it."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise SetupError(f"{path} is larger than {_MAX_BYTES // 2**20} MiB")
        if _DEEP_KEY.search(text := data.decode("utf-8-sig")):
            raise RecursionError
        return tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path} is not UTF-8 text (at line {line}); save it as that") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_toml_advice(text, str(error))}") from None


def _toml_advice(text: str, fault: str) -> str:
    """For the line that the parser names. It gives that line's key, and never its value, which may be a secret."""
    found = re.search(r"at line (\d+)", fault)
    line = text.split("\n")[int(found[1]) - 1 if found else -1].strip(" \t\r")[:1000]
    if "\xa0" in line:
        return "; that line has a no-break space, as text copied from a page may"
    if "\r" in line:
        return "; save it with Unix's or Windows' line ends"
    if line.startswith("```"):
        return "; take away the ``` that was copied with it"
    if line.startswith((";", "//")):
        return "; a comment starts with #"
    if line.startswith("[") and "twice" not in fault:
        return '; a table starts like [models.chat], or [models."acme/chat"] if its name has other signs than - and _'
    if not (parts := re.fullmatch(r"([\w.-]{1,100})\s*([=:])\s*(.*)", line)):
        return ""
    key, sign, value = parts.groups()
    if sign == ":":
        return f", in {key}; write = after a key"
    if "overwrite" in fault:
        return f", in {key}; it is given twice"
    value = re.sub(r"\s+#.*", "", value)
    return f", in {key}; " + next(mend for pattern, mend in _MENDS.items() if re.match(pattern, value))


def _listing(name: str, given: object, folder: Path) -> Listing:
    key = key_of_model(name)
    table = {"source": given} if isinstance(given, str) else given
    if not name or not isinstance(table, dict):
        raise SetupError(f"{key}: a model has a name, and is a table with a source")
    if name in Listing.__struct_fields__ and isinstance(given, str):
        raise SetupError(f"{key}: this goes in a model's own table, [models.NAME]")
    nested = (inner for inner, value in table.items() if isinstance(value, dict) and inner != "defaults")
    if inner := next(nested, None):
        raise SetupError(f'{key}.{inner}: a name with a dot goes in quotes, as in [models."{name}.{inner}"]')
    listing = _convert(table, Listing, f"{key}.")
    try:
        checks.model_name(name)
        return listing.checked(folder)
    except ValueError as error:
        raise SetupError(f"{key}: {error}") from None
    except SetupError as error:
        raise SetupError(f"{key}.{error.param}: {error.message.removeprefix(f'{error.param}: ')}") from None


def _deployments(tables: object) -> dict[str, Deployment]:
    if not (isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        raise SetupError("lerobot: write each deployment as a table, [lerobot.NAME]")
    return {name: _convert(table, Deployment, f"lerobot.{name}.") for name, table in tables.items()}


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
            fault = str(error) if shape in (Defaults, Deployment) else f"it takes {_wanted(fields[name].type, value)}"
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
    close = difflib.get_close_matches(name[:100].lower(), known if prefix else [*known, "models", "lerobot"], 1)
    return f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
