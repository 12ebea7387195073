"""The cluster's policy, in plain Python: who runs next, on which worker, in which blocks."""

from gaudi_serve.scheduler.reports import Load
from gaudi_serve.scheduler.scheduler import ProtocolError, Scheduler

__all__ = ["Load", "ProtocolError", "Scheduler"]
