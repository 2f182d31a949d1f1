"""Long jobs on Ray actors: a ledger for each model that outlives its replicas, and workers."""

from .ledger import RayJobs

__all__ = ["RayJobs"]
