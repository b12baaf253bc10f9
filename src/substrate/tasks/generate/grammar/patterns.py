"""The patterns and formats of strings: what a grammar can enforce of each."""

import re

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"  # no leap second, which few parsers take
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_UUID = "X{8}-X{4}-%sX{3}-%sX{3}-X{12}".replace("X", "[0-9a-fA-F]")
_BASE64 = "(?:X{4})*(?:X{2}==|X{3}=)?"
_SPELLED_OUT = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "ipv4": _IPV4,
    "ipv4interface": f"{_IPV4}/(?:3[0-2]|[12]?[0-9])",
    "uuid": _UUID % (("[0-9a-fA-F]",) * 2),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64.replace("X", "[A-Za-z0-9+/]")),
}

FORMAT_PATTERNS = {name: f"^{pattern}$" for name, pattern in _SPELLED_OUT.items()}  # these need no check
SHAPED_FORMATS = {  # llguidance has a shape for each of these values, which only the check makes exact
    **{name: name for name in ("duration", "email", "hostname", "ipv6", "uri")},
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
}
CHECKED_FORMATS = (
    *SHAPED_FORMATS,
    *("uri-reference", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex"),
)

# An escape, a class, the opening of a group that looks around, or one character. A class that never closes takes all
# the rest, or each further bracket would be read to the end again.
_PIECE = re.compile(r"\\k<\w+>|\\.|\[\^\]|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_IN_CLASS = re.compile(r"(\\[dDsSwW])-|-(\\[dDsSwW])|\\.|\[:\w+:\]|\[", re.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", r"\A": "^", r"\Z": "$", r"\z": "$"}
_LOOKS = "(?=", "(?!", "(?<=", "(?<!"


def portable(pattern: str) -> str:
    """What JavaScript and Python take and Rust does not, in Rust's words."""
    return "".join(_RESPELLED.get(piece) or _respelled(piece) for piece in _PIECE.findall(pattern))


def regular_parts(pattern: str) -> list[str]:
    """Patterns with no look-around or back-reference. A string that matches `pattern` matches them all."""
    pieces = _PIECE.findall(pattern)
    kept: list[str] = []
    wanted: list[str] = []
    look: list[str] = []
    depth = 0
    for piece in pieces:
        if depth or piece in _LOOKS:
            look.append(piece)
            depth += (piece == "(" or piece in _LOOKS) - (piece == ")")
            if not depth:
                # One that stands at the start speaks of the whole string, as the rules for a password do.
                if look[0] == "(?=" and kept == ["^"] and not any(each in _LOOKS for each in look[1:]):
                    wanted.append(f"^(?:{''.join(map(_regular, look[1:-1]))})")
                look = []
        else:
            kept.append(_regular(piece))
    return ["".join(kept), *([] if _has_alternatives(kept) else wanted)]


def _respelled(piece: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        return found[0].replace("-", r"\-") if found[1] or found[2] else r"\[" if found[0] == "[" else found[0]

    if piece[0] == "[":
        return "[" + _IN_CLASS.sub(escaped, piece[1:])
    return piece[1] if piece in (r"\_", r"\<", r"\>") else piece


def _regular(piece: str) -> str:
    if re.fullmatch(r"\\[1-9]|\\k<.*", piece):
        return r"(?:[\s\S]*)"
    return "" if piece in (r"\b", r"\B") else piece


def _has_alternatives(pieces: list[str]) -> bool:
    """Outside any group."""
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return True
    return False
