"""How long an answer without `max_tokens` will be. Admission needs a high estimate, which is learned from the last
answers that the same tenant got to requests of the same form."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

_FIRST_TOKENS = 128  # until an answer has been seen
_QUANTILE = 0.95
_REMEMBERED = 100  # answers of one form
_MAX_FORMS = 64  # of one tenant
# A refused request teaches nothing, so a forecast that is too high would refuse its callers for ever. It therefore
# halves for each minute in which requests came and no answer ended. One request counts for a second at most.
_HALF_LIFE_MS, _MOST_FOR_A_REQUEST_MS = 60_000, 1000


@dataclass(slots=True)
class Forecast:
    """For one tenant's requests of one form."""

    _lengths: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _high: int = _FIRST_TOKENS
    _asked_ms: float = math.inf
    _unconfirmed_ms: float = 0.0

    def tokens(self, now_ms: float) -> int:
        self._unconfirmed_ms += min(max(now_ms - self._asked_ms, 0), _MOST_FOR_A_REQUEST_MS)
        self._asked_ms = now_ms
        return math.ceil(self._high * math.exp2(-self._unconfirmed_ms / _HALF_LIFE_MS))

    def learn(self, tokens: int, is_whole: bool) -> None:
        """An answer that missed its deadline would have been longer, and is taken to have been half done."""
        self._lengths.append(tokens if is_whole else max(2 * tokens, self._high))
        self._high = sorted(self._lengths)[int(_QUANTILE * len(self._lengths))]
        self._asked_ms, self._unconfirmed_ms = math.inf, 0.0


class Forecasts:
    """Of one model. Tenants share none, or one's long answers would get another's short ones refused."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, dict[int, Forecast]] = defaultdict(dict)

    def find(self, tenant: str, form: int) -> Forecast:
        forms = self._by_tenant[tenant]
        forms[form] = forecast = forms.pop(form, None) or Forecast()  # the least recently used stands first
        if len(forms) > _MAX_FORMS:
            del forms[next(iter(forms))]
        return forecast
