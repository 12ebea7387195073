"""A strict double of Gaudi's PyTorch bridge, which computes on the CPU. See tests/support/gaudi.py.

It raises `Violation` for what the real bridge would refuse, or would accept and run badly.
"""

import os

settings_when_torch_loaded = None


class Violation(BaseException):
    """Not an Exception, so that no handler in torch or in the product can swallow it."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def autoload():
    """torch calls this as it is imported, through the `torch.backends` entry point."""
    global settings_when_torch_loaded
    settings_when_torch_loaded = dict(os.environ)
    if os.environ.get("PT_HPU_AUTOLOAD") != "0":
        import habana_frameworks.torch  # noqa: F401
