"""A package, so that its tests share one server, which ends after the last of them."""
