"""The temperature, in the forms that every sampler needs."""

from dataclasses import dataclass

from rlserve_exporters.onnx_graph.builder import GraphBuilder

PLAIN = {"temperature": 1.0}
COLD = {"temperature": 0.0}
NO_EPSILON = {"epsilon": 0.0}


@dataclass(frozen=True)
class Temperature:
    """The temperature input, split so that no row divides by zero.

    Attributes:
        warm: True in the rows that sample, false in the deterministic ones.
        value: The temperature in warm rows and 1 in the others, so that it is safe to divide by.
    """

    warm: str
    value: str

    @classmethod
    def of_rank(cls, graph: GraphBuilder, rank: int) -> "Temperature":
        """Returns the temperature shaped `[B, 1, ...]`, to broadcast against tensors of that rank."""
        temperature = graph.reshape("temperature", *[1] * (rank - 1))
        warm = graph("Greater", temperature, 0.0)
        return cls(warm, graph("Where", warm, temperature, 1.0))

    def choose(self, graph: GraphBuilder, sampled: str, certain: str) -> str:
        chosen = graph("Where", self.warm, sampled, certain)
        graph.shortcut(chosen, sampled, PLAIN)
        return graph.shortcut(chosen, certain, COLD)
