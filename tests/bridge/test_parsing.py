"""Whatever an admin types into a route is refused by name, or makes a route that works. Nothing is sent."""

import base64
import json
import re

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from yarl import URL

from substrate.bridge.routes import SECRET_PREFIX, Route, RouteTerms, declared
from substrate.bridge.topics import check_template, fill_topic
from substrate.core.errors import RequestError


def pieces(*likely, most=6):
    return st.lists(st.one_of(st.sampled_from(likely), st.text(max_size=3)), max_size=most).map("".join)


def either(*likely):
    return st.one_of(st.sampled_from(likely), st.sampled_from(likely), pieces(*likely, *"/:@[]%?\\.", "%2F", most=3))


URLS = st.tuples(
    st.sampled_from(["http://", "https://", "mqtt://", "mqtts://", " HTTP://", "http:", ""]),
    either("", "me:hunter2@", ":hunter2@", "hunter2@", "me:@", "%ff:hunter2%00@", "é:hunter2€@", "me:***@"),
    either("host.invalid", "[::1]", "[::1%25lo]", "[v1.x]", "bücher.invalid", "xn--a", "a" * 64, "1.2.3", "℀", "_a"),
    either("", ":1883", ":0", ":65536", ":", ":-1", ":٣"),
    either("", "/", "/a/../b?c=d", "?"),
).map("".join)
TEMPLATES = pieces("{tenant}", "{model}", "{kind}", "{outcome}", "{metadata.a}", "{metadata.", "{metadata}", *"{}/$+#")
SECRETS = st.one_of(st.text(), st.binary(max_size=70).map(lambda key: SECRET_PREFIX + base64.b64encode(key).decode()))
VALUES = st.one_of(pieces(*"/+#$%\0", most=3), st.sampled_from([None, True, 1.5, ["a/b"], {"#": "\n"}]))
EXAMPLES = pytest.mark.parametrize("examples", [100, pytest.param(3000, marks=pytest.mark.full)])


def result_with(value):
    facts = {"tenant": "$t", "model": None, "kind": "act", "outcome": "missed", "metadata": {"a": value}}
    return json.dumps({"data": facts}).encode()


@EXAMPLES
def test_a_url_is_refused_without_its_password_or_makes_a_route_that_is_stored_and_shown_without_it(examples):
    @settings(max_examples=examples)
    @given(URLS)
    @example("mqtt://xn--a")
    @example("http://me:hunter2@bücher.invalid%2F")
    @example("http://me:[hunter2]@")
    def check(url):
        terms = RouteTerms(tenant=None, url=url, topic="a" if url.startswith("mqtt") else None)
        try:
            route = declared("r", terms, None)
        except RequestError as error:
            assert error.param == "url" and "hunter2" not in error.message
            return
        parts, shown = URL(route.url), URL(route.shown_url)
        assert (shown.password or shown.user) in (None, "***")
        assert shown.origin() == parts.origin() and parts.host and 0 < (parts.port or 1) < 2**16
        assert f"{parts.user}:{parts.password}".encode()
        assert msgspec.json.decode(msgspec.json.encode(route), type=Route) == route
        assert declared("r", msgspec.structs.replace(terms, url=route.shown_url), route) == route

    check()


@given(SECRETS)
def test_a_secret_is_refused_or_is_a_key_that_standard_webhooks_allows(secret):
    try:
        route = declared("r", RouteTerms(tenant=None, url="http://host.invalid", secret=secret), None)
    except RequestError as error:
        assert error.param == "secret"
    else:
        assert 24 <= len(base64.b64decode(route.secret.removeprefix(SECRET_PREFIX), validate=True)) <= 64
        assert not secret or route.secret.endswith(secret.strip())


@EXAMPLES
def test_a_template_is_refused_or_makes_a_topic_that_mqtt_allows_with_the_levels_that_it_shows(examples):
    @settings(max_examples=examples)
    @given(TEMPLATES, VALUES)
    def check(template, value):
        try:
            check_template(template)
        except RequestError as error:
            assert error.param == "topic"
            return
        topic = fill_topic(template, result_with(value))
        assert re.fullmatch(r"[^$+#][^+#]*", topic) and topic.isprintable()
        assert topic.count("/") == re.sub(r"{.*?}", "", template).count("/")

    check()


def test_the_longest_topic_fits_mqtt():
    fields = "{metadata.a}" * 16
    check_template(template := fields + "🙂" * (1000 - len(fields)))
    assert 40_000 < len(fill_topic(template, result_with("\U0010ffff" * 10_000)).encode()) <= 65_535
    with pytest.raises(RequestError, match="up to 16"):
        check_template(fields + "{model}")
