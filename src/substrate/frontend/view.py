"""The models as one key sees them. Another tenant's private model is no different from one that does not exist."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from substrate.accounts.records import Key
from substrate.core.errors import RequestError, UnavailableError
from substrate.core.requests import ROUTES, Kind, Work, does
from substrate.registry.card import Card, Cards, no_such_model


@dataclass(frozen=True, slots=True)
class View:
    _cards: Cards
    _key: Key

    @property
    def served(self) -> dict[str, Card]:
        cards = {}
        for name in self._usable():
            with contextlib.suppress(UnavailableError):
                cards[name] = self._cards.card(name)
        return cards

    def has(self, name: str) -> bool:
        owner = self._cards.owner_of(name)
        return owner is not None and (owner in ("", self._key.tenant) or self._key.role == "admin")

    def find(self, name: str) -> Card:
        if not self.has(name):
            raise no_such_model(name, self._usable())
        if not self._allows(name):
            raise RequestError(f"this key may not use {name!r}", status=403, code="model_not_allowed", param="model")
        return self._cards.card(name)

    def defaults(self, name: str, kind: str) -> Mapping[str, Any]:
        """Empty for a request that will be refused, which is done later and with its trace."""
        with contextlib.suppress(UnavailableError):
            if self.has(name) and does((card := self._cards.card(name)).kind, kind):
                return card.defaults or {}
        return {}

    def of_kind(self, name: str, kind: Kind) -> Card:
        check_kind(card := self.find(name), kind)
        return card

    def _usable(self) -> list[str]:
        return [name for name in self._cards.names if self.has(name) and self._allows(name)]

    def _allows(self, name: str) -> bool:
        return self._key.models is None or name in self._key.models


def check_kind(card: Card, kind: Work) -> None:
    if not does(card.kind, kind):
        work = "take plain tensors" if kind == "infer" else kind
        message = f"model {card.name!r} cannot {work}; its route is {ROUTES[card.kind].replace('NAME', card.name)}"
        raise RequestError(message, code="wrong_kind_of_model", param="model")
