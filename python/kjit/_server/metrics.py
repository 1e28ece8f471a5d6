"""What /metrics gives, and a request's line in the log."""

import time
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kjit import _core
from kjit._scheduler import Counts
from kjit._server.jobs import Job

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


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
        self.successes = prometheus.Counter(
            "kjit_request_success", "Choices that ended", ["finished_reason"], registry=self.registry
        )
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival to its first token")
        self.between_tokens = self._seconds(
            "time_between_tokens", "From some tokens of a request to its next"
        )
        self.latency = self._seconds("e2e_request_latency", "From a request's arrival to its last token")
        self.queue = self._seconds("request_queue_time", "That its first choice waited for room")
        self.prefill = self._seconds("request_prefill_time", "The rest of the time to its first token")
        self.decode = self._seconds("request_decode_time", "From its first token to its last")
        self.per_token = self._seconds("request_time_per_output_token", "That time, for each later token")
        self.prompt_tokens = self._histogram("request_prompt_tokens", "Of each choice", _TOKENS)
        self.generated_tokens = self._histogram("request_generation_tokens", "Of each choice", _TOKENS)

    def _seconds(self, name: str, meaning: str) -> prometheus.Histogram:
        return self._histogram(f"{name}_seconds", meaning, _SECONDS)

    def _histogram(self, name: str, meaning: str, buckets: list[float]) -> prometheus.Histogram:
        return prometheus.Histogram(f"kjit_{name}", meaning, buckets=buckets, registry=self.registry)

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


class Timer:
    """Of one request."""

    def __init__(self, metrics: Metrics, job: Job) -> None:
        self._metrics, self._job = metrics, job
        self._first: float | None = None
        self._latest = job.arrival

    def tick(self) -> None:
        """Some tokens have come."""
        now = time.monotonic()
        histogram = self._metrics.between_tokens if self._first else self._metrics.first_token
        histogram.observe(now - self._latest)
        self._first, self._latest = self._first or now, now

    def stop(self) -> str:
        """Counts the request, and says how it went."""
        metrics, choices, usage = self._metrics, self._job.choices, self._job.usage()
        if usage.cached is not None:
            metrics.cached_tokens.inc(sum(choice.cached_tokens for choice in choices))
        told = f", {usage.prompt} tokens in and {usage.generated} out" if choices else ""
        if self._first is None or not all(choice.finish_reason for choice in choices):
            return f"{told}, {time.monotonic() - self._job.arrival:.3f} s"
        first, decode = self._first - self._job.arrival, self._latest - self._first
        queued = min(choice.queued_seconds for choice in choices)
        metrics.latency.observe(first + decode)
        metrics.queue.observe(queued)
        metrics.prefill.observe(first - queued)
        metrics.decode.observe(decode)
        if (later := max(len(choice.tokens) for choice in choices) - 1) > 0:
            metrics.per_token.observe(decode / later)
        for choice in choices:
            metrics.successes.labels(choice.finish_reason).inc()
            metrics.prompt_tokens.observe(len(choice.prompt))
            metrics.generated_tokens.observe(len(choice.tokens))
        reasons = " and ".join(sorted({str(choice.finish_reason) for choice in choices}))
        return f"{told}, {first + decode:.3f} s, first token {first:.3f} s, {reasons}"
