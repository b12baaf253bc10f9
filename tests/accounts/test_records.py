"""Whatever an admin types as a price or as a key's limits is refused, or is stored whole and can be counted with."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from substrate.accounts.limits import Allowance
from substrate.accounts.record_store import encode_record
from substrate.accounts.records import Key, KeyTerms, Price
from substrate.core.errors import LimitError
from substrate.core.requests import Usage

EDGES = st.sampled_from([0, 1, 10**7, 10**7 + 1, 10**12, 10**18, 2**63, -1, 0.5, 1e308, True, None, "1", []])
TYPED = st.one_of(st.integers(0, 10**7), st.integers(1, 99), EDGES)
TOKENS = st.integers(0, 10**6)
LIMITS = "requests_per_minute", "tokens_per_minute", "spend_cap", "budget_ms"


def checked(shape, fields):
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        assert any(name in str(error) for name in fields)
        return None


@given(st.dictionaries(st.sampled_from(Price.__struct_fields__), TYPED), TOKENS, TOKENS, TOKENS)
def test_a_price_charges_each_token_once_in_whole_units(fields, fresh, cached, output):
    if not (price := checked(Price, fields)):
        return
    assert msgspec.json.decode(encode_record(price), type=Price) == price
    cost = price.of(Usage(fresh + cached, output, cached_tokens=cached))
    cached_input = price.input if price.cached_input is None else price.cached_input
    assert type(cost) is int and 0 <= cost == fresh * price.input + cached * cached_input + output * price.output


@given(st.dictionaries(st.sampled_from(LIMITS), TYPED), TOKENS)
def test_a_keys_first_request_is_admitted_exactly_if_its_limits_have_room(fields, tokens):
    if not checked(KeyTerms, fields):
        return
    key = msgspec.convert(fields | {"id": "k", "tenant": "t"}, Key)
    assert msgspec.json.decode(encode_record(key), type=Key) == key
    allowance = Allowance()
    try:
        allowance.check(key, allowance.count_request(0, key))
        allowance.hold(0, key, Price(input=3), Usage(tokens), Usage(tokens))
        was_admitted = True
    except LimitError:
        was_admitted = False
    within_cap = key.spend_cap is None or key.spend_cap >= max(3 * tokens, 1)
    assert was_admitted == (within_cap and tokens <= (key.tokens_per_minute or tokens))
