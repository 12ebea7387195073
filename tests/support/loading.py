"""Loads a model with no device."""

from unittest.mock import MagicMock

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder


def open_checkpoint(model, **settings):
    return Checkpoint.open(ModelSettings.parse({"model": str(model), **settings}))


def load(checkpoint, **options):
    """A mock of the kernels, which has recorded the weights that they were given."""
    kernels = MagicMock()
    Decoder(checkpoint, kernels, **options)
    return kernels


def linear_weights(kernels):
    return [call.args[0] for call in kernels.linear.call_args_list]
