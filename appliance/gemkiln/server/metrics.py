"""Counts and times for Prometheus. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from gemkiln.api.holder import ModelHolder
from gemkiln.events import Stats

SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
TOTALS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the cache.",
    "returned_tokens": "Tokens of replies.",
    "steps": "Denoising steps.",
    "unsettled_canvases": "Canvases that reached the step cap.",
    "drafted_tokens": "Drafts proposed.",
    "accepted_drafts": "Drafts accepted.",
}
TIMES = {
    "request_seconds": "From a request to its end.",
    "queue_seconds": "From a request to its slot.",
    "first_text_seconds": "From a request to its first text or thinking.",
}


class Metrics:
    def __init__(self, holder: ModelHolder) -> None:
        self.registry = registry = CollectorRegistry()
        self._holder = holder
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "gemkiln_requests", "Answered API requests.", ["route", "status"], registry=registry
        )
        self._totals = [
            Counter(f"gemkiln_{n}", text, registry=registry) for n, text in TOTALS.items()
        ]
        self._times = [
            Histogram(f"gemkiln_{name}", text, buckets=SECONDS, registry=registry)
            for name, text in TIMES.items()
        ]
        for name, text, read in (
            ("requests_running", "Requests that have a slot.", lambda: holder.load.running),
            ("requests_waiting", "Requests that wait for one.", lambda: holder.load.waiting),
            ("slots", "Requests that can run at once.", lambda: holder.slots),
            ("cache_in_use", "The KV cache's share in requests.", lambda: holder.load.cache_in_use),
            ("cache_filled", "That, with remembered prefixes.", lambda: holder.load.cache_filled),
            ("requests_preparing", "Requests not yet in the queue.", lambda: holder.load.preparing),
            ("preparation_bytes", "Memory reserved for preparing.", lambda: holder.stage.used),
            ("preparation_limit_bytes", "The plan's for that.", lambda: holder.stage.planned),
        ):
            Gauge(f"gemkiln_{name}", text, registry=registry).set_function(read)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """The scheduler keeps this count, which starts again with each model."""
        text = "Times that a request had to give up its pages."
        yield CounterMetricFamily("gemkiln_set_backs", text, self._holder.load.set_backs)

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_work(self, stats: Stats) -> None:
        unsettled = sum(not canvas.settled for canvas in stats.canvases)
        tokens = (stats.prompt_tokens, stats.cached_tokens, stats.returned_tokens)
        amounts = (*tokens, stats.steps, unsettled, stats.drafts.drafted, stats.drafts.accepted)
        for counter, amount in zip(self._totals, amounts, strict=True):
            counter.inc(amount)
        times = (stats.seconds, stats.queue_seconds, stats.first_text_seconds)
        for histogram, seconds in zip(self._times, times, strict=True):
            if seconds is not None:
                histogram.observe(seconds)
