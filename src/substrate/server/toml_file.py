"""Reads a TOML file that a person wrote, and says how to mend one that does not parse."""

import re
import tomllib
from pathlib import Path
from typing import Any

from substrate.core.errors import SetupError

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


def read_toml(path: Path) -> dict[str, Any]:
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
        raise SetupError(f"{path} is not valid TOML: {error}{_advice(text, str(error))}") from None


def _advice(text: str, fault: str) -> str:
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
