"""PEFT's way to give some modules a rank or an alpha of their own: regular expressions for the ends of their names.

Python's matcher backtracks and cannot be stopped, so the ways that it might try are counted before it is run.
"""

import math
import re
from collections.abc import Mapping

_MAX_WAYS = 2**22  # for all patterns together; a plain name is one
_REPEAT_WAYS = 32  # about where in a module's name a repetition can end
_INERT = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)  # an escape or a class, which hides no choice


class ModulePatterns:
    def __init__(self, values: Mapping[str, float], default: float) -> None:
        """Raises ValueError, with the rest of a sentence about a pattern."""
        if sum(map(_ways_of, values)) > _MAX_WAYS:
            raise ValueError("could take too long to match; use fewer repetitions, and repeat no group")
        try:
            self._values = [(re.compile(rf"(.*\.)?({pattern})"), value) for pattern, value in values.items()]
        except (re.error, OverflowError) as error:
            raise ValueError(f"is malformed: {error}") from error
        self._default = default

    def value_for(self, module: str) -> float:
        """The first pattern that fits counts."""
        return next((value for pattern, value in self._values if pattern.fullmatch(module)), self._default)


def _ways_of(pattern: str) -> float:
    if len(pattern) > 500:
        raise ValueError("is longer than the limit of 500 characters")
    bare = _INERT.sub("x", pattern).replace("(?:", "(")
    if re.search(r"\)[*+{]|\(\?[^=!<]", bare):  # a group's flags or comment could hide a repetition from this count
        return math.inf
    choices = math.prod(part.count("|") + 1 for part in re.split(r"[()]", bare))
    return float(min(choices * 2 ** bare.count("?") * _REPEAT_WAYS ** sum(map(bare.count, "*+{")), _MAX_WAYS + 1))
