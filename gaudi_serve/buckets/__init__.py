"""Which shapes a worker warms up, and which of them a forward pass is padded to."""

from gaudi_serve.buckets.build import build_buckets

__all__ = ["build_buckets"]
