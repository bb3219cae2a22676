"""What /metrics reports."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlx_run.server.models.residency import Residency

# By their names in the runner's `stats`.
GAUGES = {
    "models_loaded": ("models_loaded", "Models in memory."),
    "running": ("requests_running", "Requests that hold pages."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "pages_in_use": ("kv_pages_in_use", "Pages that requests hold."),
    "pages_kept": ("kv_pages_kept", "Pages of finished requests, kept for later prompts."),
    "pages_allowed": ("kv_pages_allowed", "Pages that there is room for."),
    "states_kept": ("states_kept", "Recurrent states that are saved for later prompts."),
    "window_pages_in_use": ("window_pages_in_use", "Pages set aside for sliding windows."),
    "window_pages_kept": ("window_pages_kept", "Pages of windows, kept for later prompts."),
}
COUNTERS = {
    "model_loads": "Times that a model was loaded.",
    "steps": "Steps of the model.",
    "shared_steps": "Steps that served more than one request.",
    "prompt_tokens": "Tokens of prompts, cached ones included.",
    "cached_tokens": "Tokens of prompts that a cache held.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a request gave up its pages, to be computed again.",
}
FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, residency: Residency) -> None:
        self._residency, self.registry = residency, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter(
            "rlx_responses", "By HTTP status.", ["status"], registry=self.registry
        )
        self.first_token_s = Histogram(
            "rlx_time_to_first_token_seconds",
            "From a request's arrival, its wait included.",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=self.registry,
        )

    def stats(self) -> dict[str, int]:
        """Summed over the server's models."""
        stats = collections.Counter(self._residency.totals)
        for _, runner in self._residency.loaded():
            stats.update(runner.stats(), models_loaded=1)
        return stats

    def collect(self) -> Iterator[Metric]:
        stats = self.stats()
        for key, (name, meaning) in GAUGES.items():
            yield GaugeMetricFamily(f"rlx_{name}", meaning, stats[key])
        for key, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"rlx_{key}", meaning, stats[key])
