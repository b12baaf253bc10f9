"""Which web pages may call which routes. tests/console/test_other_origins.py has a browser do it."""

import pytest

from substrate.server import checks
from tests.support.servers import serving

PAGE = {"Origin": "https://app.example.com"}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-api-key"}
ALLOWED = "Access-Control-Allow-Origin"


def preflight(http, path, page=PAGE):
    return http.options(path, headers=page | ASKING | {"Authorization": ""})


def test_any_page_may_infer_and_none_may_reach_records_or_administration(http):
    for path in ("/v1/chat/completions", "/v1/messages", "/v2/models/a/b/infer", "/v1/models", "/v1/models/tiny"):
        headers = (response := preflight(http, path)).headers
        assert (response.status_code, headers[ALLOWED]) == (204, "*")
        assert headers["Access-Control-Allow-Headers"] == "authorization,x-api-key"
        assert "Access-Control-Allow-Credentials" not in headers
    for path in ("/v1/admin/keys", "/v1/traces", "/v1/contents", "/metrics", "/console", "/nothing"):
        assert (preflight(http, path).status_code, ALLOWED in preflight(http, path).headers) == (401, False)
        assert ALLOWED not in http.get(path, headers=PAGE).headers


def test_a_list_lets_in_only_its_origins():
    with (
        serving("--cors-origins", "HTTPS://App.example.com:443/,http://localhost:3000") as server,
        server.http() as http,
    ):
        assert preflight(http, "/v1/embeddings").headers[ALLOWED] == PAGE["Origin"]
        assert http.get("/v1/models", headers=PAGE).headers[ALLOWED] == PAGE["Origin"]
        other = {"Origin": "https://app.example.com.test"}
        assert preflight(http, "/v1/embeddings", other).status_code == 403
        for response in (preflight(http, "/v1/embeddings", other), http.get("/v1/models", headers=other)):
            assert ALLOWED not in response.headers


@pytest.mark.parametrize("origin", ["app.example.com", "https://*.example.com", "https://example.com/app", "null"])
def test_what_no_browser_would_send_is_no_origin(origin):
    with pytest.raises(ValueError, match="an origin like"):
        checks.origins(origin)
