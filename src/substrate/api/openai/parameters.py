"""What chat, completions and responses share: sampling, tools and the answer's format. Null means a field's default."""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from substrate.api.calls import CallParameters, Refused, check_supported
from substrate.core.budget import Budget
from substrate.core.errors import RequestError
from substrate.core.generation import Constraint, GenerateRequest, Prompt, Sampling
from substrate.core.tools import Tool, ToolChoice
from substrate.frontend.call import Call
from substrate.registry.defaults import Effort, Penalty, RepetitionPenalty, Share, Stops, Temperature, TopK

MAX_CHOICES = 128
MAX_IMAGES = 64
MAX_TOOLS = 256
MAX_SCHEMA_BYTES = 2**20  # of the answer's, and of all strict tools' together

Mode = Literal["none", "auto", "required"]
TypeName = Annotated[str, Meta(max_length=100)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
TextsOrTokens = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
Regex = Annotated[str, Meta(max_length=2**14)]
Choices = Annotated[list[Annotated[str, Meta(min_length=1, max_length=4096)]], Meta(min_length=1, max_length=4096)]

# Other servers' fields that would change the answer, with the values at which they would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "store": (False,),
    "suffix": ("",),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "guided_json": (),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    "typical_p": (1,),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "length_penalty": (1,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "n_predict": (-1,),
    "add_special_tokens": (),
    "include_reasoning": (True,),
    "thinking_token_budget": (-1,),
    **dict.fromkeys(("moderation", "structural_tag", "prompt_embeds", "logprob_token_ids"), ()),
    **dict.fromkeys(("repetition_detection", "kv_transfer_params", "ec_transfer_params", "think"), ()),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("watermarking", "raw", "truncate", "shift"), (False,)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "vllm_xargs", "options"), ({},)),
    **dict.fromkeys(("documents", "logits_processors", "images", "context"), ([],)),
    **dict.fromkeys(("format", "system", "template", "guided_whitespace_pattern", "regex", "ebnf"), ("",)),
    **dict.fromkeys(("dynatemp_range", "n_probs", "n_indent", "top_a", "min_new_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("min_keep", "n_cmpl", "tfs_z", "num_beams"), (0, 1)),
    **dict.fromkeys(("post_sampling_probs", "return_tokens", "no_stop_trim"), (False,)),
    **dict.fromkeys(("samplers", "lora", "response_fields", "stop_sequences", "stop_regex"), ([],)),
    **dict.fromkeys(("max_new_tokens", "num_predict", "do_sample", "enable_thinking", "thinking", "lora_path"), ()),
    "repeat_last_n": (-1,),
    "reasoning_format": ("auto", "deepseek"),
}
_unsupported_of = operator.attrgetter(*_UNSUPPORTED)
Unsupported = msgspec.defstruct(
    "Unsupported", [(name, Refused, None) for name in _UNSUPPORTED], bases=(CallParameters,), kw_only=True
)


class Function(msgspec.Struct, kw_only=True):
    name: Annotated[str, Meta(max_length=128)] = ""
    description: str | None = None
    parameters: dict[str, Any] | tuple[()] | None = None  # PHP and Lua write an empty object as a list
    strict: bool | None = None


def check_type(kind: str, param: str) -> None:
    if kind != "function":
        message = f"a tool of type {kind!r} is not supported; only functions are, which the caller runs"
        raise RequestError(message, code="unsupported_parameter", param=param)


def to_tools(functions: Sequence[Function]) -> tuple[Tool, ...]:
    for name, count in Counter(each.name for each in functions).items():
        if not re.fullmatch(r"[\w.:-]+", name, re.ASCII):
            raise RequestError(f"a tool's name is letters, digits and _ - . : and not {name!r}", param="tools")
        if count > 1:
            raise RequestError(f"two tools are named {name}", param="tools")
    tools = [
        Tool(x.name, x.description, _text(x.parameters, "tools") if x.parameters else None, bool(x.strict))
        for x in functions
    ]
    _check_size(sum(len(tool.parameters or "") for tool in tools if tool.strict), "tools")
    return tuple(tools)


def to_choice(tools: Sequence[Tool], mode: Mode, names: Sequence[str] | None, parallel: bool | None) -> ToolChoice:
    """With `names`, only those."""
    known = [tool.name for tool in tools]
    if unknown := set(names or ()) - set(known):
        raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among the tools", param="tool_choice")
    allowed = () if mode == "none" else tuple(name for name in known if names is None or name in names)
    if mode == "required" and not allowed:
        raise RequestError("tool_choice asks for a call, and there is no tool to call", param="tool_choice")
    return ToolChoice(allowed, mode == "required", parallel is not False)


def to_schema(kind: str, schema: dict[str, Any] | None, param: str) -> str | None:
    if kind == "json_schema" and schema is None:
        raise RequestError("a format of type json_schema needs its `schema`", param=param)
    if kind == "json_object" and schema is not None:  # llama.cpp's way
        kind = "json_schema"
    text = {"text": None, "json_object": '{"type": "object"}'}.get(kind, _text(schema, param))
    _check_size(len(text or ""), param)
    return text


def wants_thinking(effort: Effort | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


def thinking_limit(budget: int | None) -> int | None:
    return None if budget == -1 else budget


def _text(schema: object, param: str) -> str:
    try:
        return msgspec.json.encode(schema).decode()
    except RecursionError:  # it was only just shallow enough to be read
        raise RequestError("the schema is nested too deeply", code="invalid_schema", param=param) from None


def _check_size(size: int, param: str) -> None:
    if size > MAX_SCHEMA_BYTES:
        message = f"{param} has {size:,} characters of schema; the limit is {MAX_SCHEMA_BYTES:,}"
        raise RequestError(message, code="invalid_schema", param=param)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None

    def to_schema(self) -> str | None:
        return to_schema(self.type, self.json_schema.schema if self.json_schema else self.schema, "response_format")


class StructuredOutputs(msgspec.Struct):
    regex: Regex | None = None
    choice: Choices | None = None
    json: Refused = None
    json_object: Refused = None
    grammar: Refused = None
    structural_tag: Refused = None

    def to_constraints(self) -> list[Constraint]:
        for name in ("json", "json_object", "grammar", "structural_tag"):
            if getattr(self, name) not in (None, False):
                message = (
                    f"structured_outputs takes `regex` or `choice`, and not `{name}`; for JSON, use response_format"
                )
                raise RequestError(message, code="unsupported_parameter", param="structured_outputs")
        return _constraints(self.regex, "structured_outputs", self.choice, "structured_outputs")


def _constraints(regex: str | None, of_regex: str, choices: list[str] | None, of_choices: str) -> list[Constraint]:
    _check_size(sum(map(len, choices or ())), of_choices)
    given = Constraint(of_regex, regex), Constraint(of_choices, choices=tuple(choices or ()))
    return [each for each in given if each.regex or each.choices]


class Parameters(Unsupported, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    honoured: ClassVar[tuple[str, ...]] = ()  # those of the unsupported fields that one route does read

    token_budget_ms: float | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=64)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None
    structured_outputs: StructuredOutputs | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1000)] | None = None
    seed: int | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=4096)] | None = None

    @property
    def wants_json(self) -> bool:
        return bool(self.response_format and self.response_format.type != "text")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A model's `stop` is for text. It could only cut an answer that has a shape."""
        is_shaped = self.wants_json or self.guided_regex or self.guided_choice or self.structured_outputs
        return CallParameters.with_defaults(self, {**defaults, "stop": None} if is_shaped else defaults)

    def budget_of(self, call: Call[Any]) -> Budget:
        return call.read_budget(self.budget_ms, token_budget_ms=self.token_budget_ms, streamed=bool(self.stream))

    def _constraint(self) -> Constraint | None:
        given = _constraints(self.guided_regex, "guided_regex", self.guided_choice, "guided_choice")
        given += self.structured_outputs.to_constraints() if self.structured_outputs else ()
        if len({(each.regex, each.choices) for each in given}) > 1:
            raise RequestError("an answer takes one regex or one list of choices", param=given[-1].param)
        return next(iter(given), None)

    def generation(
        self, prompts: tuple[Prompt, ...], max_tokens: int | None, alternatives: int | None, echo: bool = False
    ) -> GenerateRequest:
        n = self.n or 1
        if _unsupported_of(self).count(None) < len(_UNSUPPORTED):  # or there is no need to go through them all
            check_supported(self, {name: each for name, each in _UNSUPPORTED.items() if name not in self.honoured})
        check_supported(self, {"best_of": (n,)})
        if len(prompts) * n > MAX_CHOICES:
            raise RequestError(f"this asks for {len(prompts) * n} choices; the limit is {MAX_CHOICES}", param="prompt")
        given = {name: value for name in Sampling.__slots__ if (value := getattr(self, name)) is not None}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        request = GenerateRequest(
            self.model,
            prompts,
            Sampling(**given),
            max_tokens=max_tokens,
            n=n,
            stop=tuple(filter(None, stops)),
            ignore_eos=bool(self.ignore_eos),
            alternatives=alternatives,
            echo=echo,
            schema=self.response_format.to_schema() if self.response_format else None,
            chosen=tuple(given),
            cache_salt=self.cache_salt or "",
            min_tokens=self.min_tokens or 0,
            stop_tokens=tuple(self.stop_token_ids or ()),
            constraint=self._constraint(),
        )
        check_images(request, "messages")
        return request


def check_continuable(request: GenerateRequest, param: str) -> None:
    if request.is_shaped:
        message = (
            "a schema, a regex, a choice or a forced call shapes an answer from its start, so it cannot continue one"
        )
        raise RequestError(message, code="unsupported_parameter", param=param)


def check_images(request: GenerateRequest, param: str) -> None:
    if (count := len(request.images)) > MAX_IMAGES:
        raise RequestError(f"the messages have {count} images; the limit is {MAX_IMAGES}", param=param)


def texts_or_tokens(given: TextsOrTokens, param: str) -> tuple[str | tuple[int, ...], ...]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(given, str):
        return (given,)
    tokens = tuple(item for item in given if isinstance(item, int))
    if len(tokens) == len(given):
        return (tokens,)
    if tokens:
        raise RequestError(f"{param} mixes token ids with texts or lists", param=param)
    return tuple(item if isinstance(item, str) else tuple(item) for item in given if not isinstance(item, int))
