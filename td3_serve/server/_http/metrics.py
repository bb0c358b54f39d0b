"""The server's counters, over all transports, as Prometheus reads them."""

from collections.abc import Iterator
from itertools import accumulate, product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from td3_serve._core import Fault, Statistics
from td3_serve.server._service import Service

# The others arise in a client's own guard.
_FAULTS = (
    Fault.non_finite_observation,
    Fault.non_finite_action,
    Fault.non_finite_state,
    Fault.backend_failed,
)


class ServerMetrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        transports = sorted({listener.address.scheme for listener in self._service.listeners})
        yield from self._requests(transports)
        yield from self._policies()
        yield from self._connections(transports)

    def _requests(self, transports: list[str]) -> list[Metric]:
        by = ["policy", "transport"]
        requests = CounterMetricFamily("td3_requests", "Steps and batches evaluated.", labels=by)
        faults = CounterMetricFamily("td3_faults", "Those with a fault.", labels=[*by, "fault"])
        warned = CounterMetricFamily(
            "td3_warnings", "Those with a warning.", labels=[*by, "warning"]
        )
        latency = HistogramMetricFamily(
            "td3_request_duration_seconds", "From a whole request to its ready reply.", labels=by
        )
        ends = [*map(floatToGoString, Statistics.bounds), "+Inf"]
        for model, transport in product(self._service.repository, transports):
            statistics, labels = model.statistics[transport], [model.name, transport]
            counts = list(accumulate(statistics.buckets))
            requests.add_metric(labels, counts[-1])
            latency.add_metric(labels, list(zip(ends, counts, strict=True)), statistics.seconds)
            for fault in _FAULTS:
                faults.add_metric([*labels, fault.name], statistics.faults[fault])
            warned.add_metric([*labels, "observation_out_of_range"], statistics.out_of_range)
            warned.add_metric([*labels, "observation_outside_space"], statistics.outside_space)
        return [requests, faults, warned, latency]

    def _policies(self) -> list[Metric]:
        in_use = GaugeMetricFamily(
            "td3_policy_info", "What is being served.", labels=["policy", "checksum", "backend"]
        )
        reloads = CounterMetricFamily("td3_reloads", "Reloads.", labels=["policy", "result"])
        for model in self._service.repository:
            policy = model.current.policy
            in_use.add_metric([model.name, policy.contract.checksum, policy.backend], 1)
            for result, count in model.reloads.items():
                reloads.add_metric([model.name, result], count)
        return [in_use, reloads]

    def _connections(self, transports: list[str]) -> list[Metric]:
        by = ["transport"]
        connections = GaugeMetricFamily("td3_connections", "Open connections.", labels=by)
        refusals = CounterMetricFamily(
            "td3_refusals", "Requests turned away, and connections cut off.", labels=by
        )
        for transport in transports:
            same = [each for each in self._service.listeners if each.address.scheme == transport]
            connections.add_metric([transport], sum(each.connections for each in same))
            refusals.add_metric([transport], self._service.refusals[transport])
        held = GaugeMetricFamily(
            "td3_unfinished_bytes", "Held for unfinished HTTP requests.", self._service.budget.held
        )
        return [connections, refusals, held]
