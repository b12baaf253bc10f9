"""What the recorded frames hold."""

from substrate.core.budget import Budget
from substrate.core.errors import Failure
from substrate.core.generation import Conversation, Delta, GenerateRequest, Message, Sampling
from substrate.core.requests import Image, Usage
from substrate.core.tensors import Tensor, TensorRequest, TensorSpec
from substrate.grid.peers.messages import Beat, Hello, Holding, Output, Work
from substrate.registry.admin import Row
from substrate.registry.card import Card

_CHAT = Conversation((Message("user", ("Open?", Image(b"\x89PNG", "low"))),))
_SAMPLING = Sampling(temperature=0.5, logit_bias={7: -1.0}, seed=2**70)
_TENSOR = Tensor(TensorSpec("x", "UINT8", (2,)), memoryview(b"\1\2"))

CALLS = [
    [0, 0, Hello()],
    [1, 0, Work("acme", "caller", GenerateRequest("chat", (_CHAT,), _SAMPLING), Budget(300.0, 50.0, True), 1.5)],
    [2, 0, Work("acme", "caller", TensorRequest("affine", (_TENSOR,)), Budget(), 0.0)],
]
_BEAT = Beat(name="a", run="1f", number=9, state="ready", step_ms={"chat": 2.0}, used=[(9, "key_1", 1, 40)])
_HOLDING = Holding(Row(name="chat", resident=True), Card("chat", "generate", "v1", 2048, 1.0), revision="2e")
REPLIES = [
    [0, 0, True, (_BEAT, {"chat": _HOLDING})],
    [1, 1, False, Output([Delta(0, "Yes", token=5)], Usage(40, 1), 3.0, 0.5, 2.5, 2.0)],
    [2, 0, True, Failure("BudgetError", "too slow", 503, "budget_unmeetable", None, 12.5)],
]
