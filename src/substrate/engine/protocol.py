"""All that the front end and an engine say to each other.

Each exchange has a number, which the front end chooses, and so has each model. Times are on the machine's monotonic
clock, which both processes read. What may be large travels in a parcel, whose type each field's comment gives.
"""

import msgspec

from substrate.core.errors import Failure
from substrate.core.traces import Estimate
from substrate.engine.scheduler.jobs import Verdict
from substrate.ipc.parcels import Parcel


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    number: int


class Submit(_Message):
    """A request. The answer is `Refused`, or `Progress` until it has ended."""

    model: int
    adapter: int | None
    inputs: Parcel  # the model's `Inputs`
    tenant: str
    arrived_ms: float
    due_ms: float | None  # when its answer, or a stream's first token, must leave the engine
    pace_ms: float | None
    streamed: bool
    expected_outputs: int  # a high forecast of its outputs, if it sets no limit
    is_trial: bool  # it only asks whether it would be accepted, and ends there
    every_ms: float | None = None  # it is not run, but reserves time for one like it this often, until it is cancelled
    is_live: bool = False  # it is for a camera, a robot or a listener


class Cancel(_Message):
    superseded: bool = False  # a newer request replaces it, so it ends with that error, unless it has begun


class Hold(_Message):
    """Holds a request back while its caller reads too slowly, or lets it go on."""

    is_held: bool


class Allow(_Message):
    """How many pages the cache of the model with this number may fill."""

    pages: int


class Allot(_Message):
    """The tenants' weights and reservations."""

    allotments: Parcel  # Allotments


class Refused(_Message):
    verdict: Verdict


class Progress(_Message):
    """The first one says that the request was accepted, or that it failed before it could be."""

    was_accepted: bool
    has_begun: bool
    outputs: Parcel | None  # a list of the model's `Output`, with all that is new
    output_tokens: int
    cached_tokens: int
    predicted_ms: float | None
    estimate: Estimate | None
    queue_ms: float
    compute_ms: float
    device_ms: float
    busy_ms: float
    has_ended: bool
    failure: Failure | None


# Each of these commands is answered by one `Done`.


class Load(_Message):
    """Takes a model or an adapter into memory. The result is its `signatures`."""

    model: int
    recipe: Parcel | None  # Recipe[Loadable], if this engine has not made it yet


class Warm(_Message):
    """Runs a model's programs, to measure their costs."""

    model: int


class Probe(_Message):
    """Runs one short step of a model."""

    model: int


class Unload(_Message):
    model: int
    forget: bool  # if not, it gives back only its memory, and returns without being measured again


class Report(_Message):
    """The result is `Status`."""


class Done(_Message):
    result: Parcel | None
    failure: Failure | None


class Status(msgspec.Struct):
    jobs: int = 0
    pages_held: int = 0
    step_ms: dict[int, float] = {}  # by model: how fast it runs just now, in a measure that nodes can compare
    down: list[int] = []  # models whose own process is being started again
    running_ms: float = 0.0  # how long the step that is under way has run


class Hardware(msgspec.Struct):
    """The result of the `Done` with the number 0, which an engine sends unasked once it has its device."""

    name: str
    capability: int = 0  # of a GPU
    free_bytes: int = 0  # of a GPU's memory


Command = Load | Warm | Probe | Unload | Report
ToEngine = Submit | Cancel | Hold | Allow | Allot | Command
FromEngine = Progress | Refused | Done
