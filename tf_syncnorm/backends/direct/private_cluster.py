"""The addresses of a strategy's workers, from its private copy of the cluster."""

from typing import Any


def worker_addresses(strategy: Any) -> list[str]:
    """In the order of their replicas. The public resolver would ask its source again."""
    cluster = strategy.extended._cluster_spec
    kinds = (kind for kind in ("chief", "worker") if kind in cluster.jobs)
    return [address for kind in kinds for address in cluster.job_tasks(kind)]
