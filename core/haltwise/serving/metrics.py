"""What the server tells Prometheus."""

from typing import final

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)


@final
class Metrics:
    def __init__(self, cap: int) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("haltwise_requests", "Requests to /predict.", ["status"], registry=registry)
        self.seconds = Histogram(
            "haltwise_request_seconds", "From a request's arrival to its answer.", buckets=_SECONDS, registry=registry
        )
        self.steps = Histogram(
            "haltwise_input_steps", "An input's mean steps a token.", buckets=range(1, cap + 1), registry=registry
        )
        self.queue = Gauge("haltwise_queue_inputs", "Inputs that are waiting or running.", registry=registry)
        self.threshold = Gauge("haltwise_threshold", "For a request that sets none.", registry=registry)
