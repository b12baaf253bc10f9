"""What an architecture builds: the graphs of one model, and the kind of request that they answer."""

from dataclasses import dataclass

from substrate.core.requests import Kind
from substrate.graph.ops import Graph


@dataclass(frozen=True)
class Network:
    kind: Kind
    graph: Graph
    media_encoder: Graph | None = None  # turns images or audio into what `graph` reads

    @property
    def graphs(self) -> list[Graph]:
        return [self.graph, self.media_encoder] if self.media_encoder else [self.graph]
