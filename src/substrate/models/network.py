"""What an architecture builds: the graphs of one model, and the kind of request that they answer."""

from dataclasses import dataclass

from substrate.core.requests import Kind
from substrate.graph.ops import Graph, Weight, weights_of

OTHER_WAYS = "Serve it with another engine and add that one's URL as an upstream, or export it to an .onnx file"


@dataclass(frozen=True)
class Network:
    kind: Kind
    graph: Graph
    media_encoder: Graph | None = None  # turns images or audio into what `graph` reads
    prefix_encoder: Graph | None = None  # between the two, for a policy
    other_weights: tuple[Weight, ...] = ()  # which are in no graph
    draft_head: Graph | None = None  # guesses further tokens from `graph`'s second output

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in (self.graph, self.media_encoder, self.prefix_encoder, self.draft_head) if graph]

    @property
    def weights(self) -> list[Weight]:
        return [*weights_of(*self.graphs), *self.other_weights]
