import torch

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.doctor.rig import make_batch
from gaudi_serve.kernels.hpu import plugin
from gaudi_serve.kernels.interface import Shape
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder
from tests.support.checkpoints import save_checkpoint
from tests.support.device_check import open_device


def test_a_buckets_graphs_do_not_grow_with_depth(card, tmp_path):
    folder = save_checkpoint(tmp_path / "model", num_hidden_layers=12)
    checkpoint = Checkpoint.open(ModelSettings(model=str(folder)))
    device = open_device(
        checkpoint, plugin.load(), dtype=torch.bfloat16, cache_dtype=torch.bfloat16
    )
    decoder = Decoder(checkpoint, device.kernels)
    for attention in decoder.attentions:
        attention.allocate(1)
    device.run(decoder, make_batch([range(1)], 16), Shape("decode", 2, 2))
    assert card.num_compiles == 4  # the embedding, a layer, the last norm, the sampler's input
