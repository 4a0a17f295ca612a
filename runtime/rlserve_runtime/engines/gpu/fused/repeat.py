"""The fast path for a step that has the same form as the previous one, like nearly all steps of a simulation.

A small policy's kernel can take less time than the Python that prepares it. Here only the addresses change.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rlserve_runtime.engines.decision import Results
from rlserve_runtime.engines.gpu.cuda import Cuda
from rlserve_runtime.engines.gpu.cuda_arrays import ResultMemory
from rlserve_runtime.engines.gpu.fused.kernel import Kernel
from rlserve_runtime.engines.gpu.fused.transfers import Transfers
from rlserve_runtime.support.dlpack import Exchange


class RepeatedStep:
    """A step of all agents in a group, with inputs from one library on the device, and results that stay there."""

    def __init__(
        self,
        cuda: Cuda,
        kernel: Kernel,
        transfers: Transfers,
        exchange: Exchange,
        given: Mapping[str, Any],
        results: ResultMemory,
        arrange: Callable[[Mapping[str, Any]], Results],
    ) -> None:
        """Takes ownership of `transfers`, which describes the step. `given` must have passed its checks."""
        self._cuda, self._kernel, self._transfers, self._exchange = cuda, kernel, transfers, exchange
        self._results, self._arrange = results, arrange
        self._inputs = {name: (exchange.locator(value), kernel.word_of(name)) for name, value in given.items()}
        self._outputs = [(word, start) for name, start in results.starts.items() if (word := kernel.word_of(name))]

    def run(self, given: Mapping[str, Any], steps: int) -> Results | None:
        """Returns None if the arrays are unlike the first step's, or a check fails. The general path then runs."""
        cuda, transfers, call = self._cuda, self._transfers, self._transfers.call
        if given.keys() != self._inputs.keys():
            return None
        for name, (locate, word) in self._inputs.items():
            if not (address := locate(given[name])):
                return None
            if word:
                call[word] = address
        stream = self._exchange.current_stream(cuda.index)
        with cuda:
            block = self._results.take()
            for word, start in self._outputs:
                call[word] = block.address + start
            try:
                self._kernel.queue(transfers, steps, stream)
                results = self._arrange(self._results.arrays_in(block))  # This overlaps with the kernel.
            finally:
                self._results.wait(stream)
        return None if transfers.flags.value else results
