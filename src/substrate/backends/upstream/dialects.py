"""The fields on which OpenAI-compatible servers differ. Each passes over those that it does not know, so a field is
sent in the server's own spelling or the request is refused."""

import re
from typing import Any, Literal

from substrate.core.errors import RequestError

Dialect = Literal["vllm", "llama-server", "ollama"]  # the first stands for any server that is not recognised

_ONLY_IN_VLLM = "min_tokens", "stop_token_ids", "structured_outputs"
_NOT_IN_OLLAMA = *_ONLY_IN_VLLM, "top_k", "min_p", "repetition_penalty", "logit_bias", "n", "ignore_eos", "echo"
_OLLAMA_EFFORTS = {"minimal": "none", "xhigh": "high"}


def dialect_of(fingerprint: object) -> Dialect:
    """From the `system_fingerprint` of its answers. llama-server's is its build number and commit."""
    if fingerprint == "fp_ollama":
        return "ollama"
    return "llama-server" if re.fullmatch(r"b\d+-\w+", str(fingerprint)) else "vllm"


def spelled(body: dict[str, Any], dialect: Dialect, is_shared: bool) -> dict[str, Any]:
    """`body` is in vLLM's spelling. `is_shared` says that several tenants have used this server."""
    body, options = dict(body), body.get("chat_template_kwargs", {})
    if dialect == "ollama":
        unheard = [name for name in (*_NOT_IN_OLLAMA, "thinking_token_budget") if name in body]
        unheard += ["tool_choice"] * (body.get("tool_choice") == "required")
        unheard += ["parallel_tool_calls"] * (body.get("parallel_tool_calls") is False)
        unheard += ["add_generation_prompt"] * (body.get("continue_final_message") is False)
        _refuse(unheard, "Ollama")
        if effort := "none" if options.get("enable_thinking") is False else body.get("reasoning_effort"):
            body["reasoning_effort"] = _OLLAMA_EFFORTS.get(effort, effort)
    elif dialect == "llama-server":
        _refuse([name for name in _ONLY_IN_VLLM if name in body], dialect)
        if "repetition_penalty" in body:  # its own covers only the last 64 tokens
            body |= {"repeat_penalty": body.pop("repetition_penalty"), "repeat_last_n": -1}
        if "thinking_token_budget" in body:
            body["thinking_budget_tokens"] = body.pop("thinking_token_budget")
        if "reasoning_effort" in body:
            body["chat_template_kwargs"] = options | {"reasoning_effort": body["reasoning_effort"]}
        if is_shared:  # it has no `cache_salt`, and a cached prefix would tell of another tenant's prompt
            body["cache_prompt"] = False
    return body


def _refuse(unheard: list[str], server: str) -> None:
    for name in unheard:
        what = "regex or choice" if name == "structured_outputs" else name
        message = f"this model's upstream is {server}, which would ignore this {what}; leave it out"
        raise RequestError(message, code="unsupported_parameter", param=name)
