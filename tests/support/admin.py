"""The calls that the tests of adapters, swaps and residency make again and again, with a plain or an async client."""


def put(http, name, source, **fields):
    return http.put(f"/v1/admin/models/{name}", json={"source": str(source)} | fields)


def complete(http, model, **fields):
    body = {"model": model, "prompt": "x" * 40, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return http.post("/v1/completions", json=body | fields)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def scores(response):
    return ok(response)["choices"][0]["logprobs"]["token_logprobs"]


def cached_tokens(response):
    return ok(response)["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["message"]


def rows(response):
    return {row["name"]: row for row in ok(response)["data"]}
