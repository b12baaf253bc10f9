"""substrate chat"""

import sys
from collections.abc import Iterable, Iterator

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Whole
from substrate.cli.output import print_result, remark
from substrate.client.synchronous import Client
from substrate.core.errors import RequestError


def chat(
    *prompt: str,
    model: str | None = None,
    system: str | None = None,
    max_tokens: Whole | None = None,
    temperature: float | None = None,
    budget_ms: float | None = None,
    json: bool = False,
    connection: Connection = Connection(),
) -> None:
    """Talk to a model.

    Parameters
    ----------
    prompt
        One question. Without it, standard input is read; on a terminal, as a conversation.
    model
        By default, the server's first.
    system
        Instructions for the model.
    max_tokens
        The longest answer.
    temperature
        0 always takes the likeliest token. By default the model's, or 0.3 if it has none.
    budget_ms
        Ask for the whole answer within this time. If it cannot be had, the command says so and fails.
    json
        Print each answer whole, as a line of JSON.
    """
    model = connection.ready_model(model)
    if temperature is None:
        temperature = connection.get(path_of("/v1/models", model)).get("defaults", {}).get("temperature", 0.3)
    messages = [{"role": "system", "content": system}] if system else []
    with Client(api_key=connection.key, base_url=connection.base_url) as client:

        def answer_to(asked: list[dict[str, str]]) -> Iterable[str]:
            if budget_ms is None:
                return client.stream(model, asked, max_tokens=max_tokens, temperature=temperature)
            return [client.generate(model, asked, max_tokens=max_tokens, temperature=temperature, budget_ms=budget_ms)]

        for question in _questions(prompt):
            asked, answer = [*messages, {"role": "user", "content": question}], ""
            try:
                for piece in answer_to(asked):
                    answer += piece
                    if not json:
                        print(piece, end="", flush=True)
            except KeyboardInterrupt:  # in a conversation, it ends only this answer
                if prompt or not sys.stdin.isatty():
                    raise
            print_result({"model": model, "text": answer}, json, "")
            messages = [*asked, {"role": "assistant", "content": answer}]


def _questions(prompt: tuple[str, ...]) -> Iterator[str]:
    if prompt or not sys.stdin.isatty():
        if not (question := " ".join(prompt) or sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")).strip():
            raise RequestError("there is no question: give one as an argument, or on standard input")
        yield question
        return
    import readline  # noqa: F401  (gives `input` editing and history)

    remark("Ctrl-D ends the conversation.")
    try:
        while True:
            if line := input("> ").strip():
                yield line
    except EOFError:
        print()
