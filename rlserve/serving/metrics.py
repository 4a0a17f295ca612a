"""What `/metrics` shows."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector


class Histogram:
    """A histogram with no locks, written only by the event loop.

    prometheus_client's locks cost a tenth of a request.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def family(self, name: str, meaning: str) -> Metric:
        buckets = zip([*map(str, map(float, self._bounds)), "+Inf"], itertools.accumulate(self._counts), strict=True)
        return HistogramMetricFamily(name, meaning, list(buckets), self.sum)


class Metrics(Collector):
    def __init__(self) -> None:
        self.policy_id, self.rewards = "", 0
        self.requests: Counter[tuple[str, int]] = Counter()
        self.swaps = Counter({"swapped": 0, "refused": 0})
        self.seconds = Histogram([step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)])
        self.batch_size = Histogram([2**power for power in range(11)])
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("rlserve_requests", "Authorised POST requests.", labels=["route", "status"])
        for (route, status), count in self.requests.items():
            requests.add_metric([route, str(status)], count)
        swaps = CounterMetricFamily("rlserve_swaps", "Replacements of the policy file.", labels=["result"])
        for result, count in self.swaps.items():
            swaps.add_metric([result], count)
        policy = GaugeMetricFamily("rlserve_policy_info", "The policy being served.", labels=["policy_id"])
        policy.add_metric([self.policy_id], 1)
        yield from (requests, swaps, policy)
        yield CounterMetricFamily("rlserve_decisions", "Decisions made.", self.batch_size.sum)
        yield CounterMetricFamily("rlserve_rewards", "Rewards recorded.", self.rewards)
        yield self.seconds.family("rlserve_request_seconds", "From a request's headers to its reply.")
        yield self.batch_size.family("rlserve_batch_size", "Decisions in one call of the policy.")
