from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kjit import _core
from kjit._scheduler import Counts

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, scheduler: _core.Scheduler) -> None:
        self._scheduler = scheduler
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        self.answers = prometheus.Counter(
            "kjit_requests",
            "Requests to /v1, by HTTP status; 499 if the client left",
            ["status"],
            registry=self.registry,
        )
        self.cached_tokens = prometheus.Counter(
            "kjit_cached_tokens",  # anyone may read this, so it says no more than the answers did
            "Prompts' tokens that were reused from the cache, in the requests that were told so",
            registry=self.registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival to its first token")
        self.between_tokens = self._seconds(
            "time_between_tokens", "From some tokens of a request to its next"
        )

    def _seconds(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(f"kjit_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        now = Counts(*self._scheduler.counts())
        yield GaugeMetricFamily("kjit_requests_waiting", "Choices that wait for room", now.waiting)
        yield GaugeMetricFamily("kjit_requests_running", "Choices in the batch", now.running)
        yield GaugeMetricFamily("kjit_cache_tokens", "The cache's size", self._scheduler.tokens)
        yield GaugeMetricFamily(
            "kjit_cache_free_tokens", "In the pages that no choice holds", now.free_tokens
        )
        yield CounterMetricFamily("kjit_prompt_tokens", "Of the choices that have begun", now.prompt_tokens)
        yield CounterMetricFamily("kjit_generated_tokens", "Drawn", now.generated_tokens)
        yield CounterMetricFamily("kjit_set_aside", "Preemptions of a choice", now.set_aside)
        checked, accepted = self._scheduler.draft_counts
        yield CounterMetricFamily("kjit_drafts_checked", "By speculative decoding", checked)
        yield CounterMetricFamily("kjit_drafts_accepted", "Of those", accepted)
