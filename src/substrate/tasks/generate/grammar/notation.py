"""How a family of models writes a call's arguments. The grammar is written from this, and the call is read by it."""

import json
import re
from dataclasses import dataclass

# Templates print these values as Python does, so a model may have learned either spelling.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, slots=True)
class Notation:
    """In any but JSON's, a string has no escapes: it runs up to the text that ends it."""

    opening: str = "{"
    closing: str = "}"
    separator: str = ", "
    before_name: str = ""
    after_name: str = ": "
    not_in_names: str | None = None  # a name without these characters has no quotation marks; None if all have them
    quote: str = ""  # around a string. Lists and objects inside the arguments are then in this notation too
    after_value: str = ""  # if there is no quote: it ends each argument, whose type only the schema tells
    keeps_order: bool = True  # of a schema's properties; a template may sort them, and the model then does too

    @property
    def inner(self) -> "Notation":
        """Of the lists and objects inside the arguments."""
        return self if self.quote else JSON

    @property
    def bare_name(self) -> str:
        """A regex."""
        excluded = "".join(f"\\x{ord(each):02X}" for each in f'"{self.not_in_names}')
        return rf"[^\x00-\x20{excluded}][^\x00-\x1F{excluded}]*"

    def spell(self, name: str) -> str:
        is_bare = self.not_in_names is not None and re.fullmatch(self.bare_name, name)
        return name if is_bare else json.dumps(name, ensure_ascii=False)


JSON = Notation()
