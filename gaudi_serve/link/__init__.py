"""The road that requests, plans and tokens take: msgspec messages over ZeroMQ.

The scheduler owns a `Hub`, and each worker and ingress holds a `Link` to it. A link lives as long
as its connection: it delivers every message in order, or it is lost and both ends find out. So
nothing is acknowledged or sent twice. A peer dials again, and starts afresh.
"""
