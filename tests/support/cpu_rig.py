"""Runs a few operations on given rows, on the cpu device or on the portable one."""

from dataclasses import replace

import numpy as np
import torch

from gaudi_serve.kernels.cpu.device import CpuDevice
from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, DeviceOptions, Shape
from gaudi_serve.kernels.portable.device import PortableDevice

OPTIONS = DeviceOptions(torch.float32, torch.float32, 16, 1024, 40, 700, "")


def randn(*shape):
    """Values that bfloat16 holds exactly, so that every precision starts from the same ones."""
    return torch.randn(*shape).bfloat16().float()


def options_for(dtype, **changes):
    return replace(OPTIONS, **{"dtype": dtype, "cache_dtype": dtype} | changes)


def batch_of(chunks, tables, adapters=None, outputs=None):
    """A chunk is (token ids, first position). A token's id is its row of the rig's table."""
    token_ids = np.concatenate([ids for ids, _ in chunks]).astype(np.int32)
    positions = np.concatenate([start + np.arange(len(ids)) for ids, start in chunks])
    return Batch(
        token_ids,
        positions.astype(np.int32),
        positions.astype(np.int32),
        np.array([NO_ADAPTER] * len(token_ids) if adapters is None else adapters, np.int32),
        np.cumsum([0, *(len(ids) for ids, _ in chunks)], dtype=np.int32),
        np.array(tables, np.int32),
        np.array(range(len(token_ids)) if outputs is None else outputs, np.int32),
    )


def all_rows(count, **extras):
    return batch_of([(range(count), 0)], [range(64)], **extras)


class Rig:
    def __init__(self, device_type, options, table, build):
        """`build(kernels)` gives an operation, which is applied to rows of `table`."""
        self.device, self._block_size = device_type(options), options.block_size
        embed, self.operation = self.device.kernels.embedding(table), build(self.device.kernels)
        self._model = lambda inputs: self.operation(embed(inputs), inputs)

    def run(self, batch):
        shape = Shape("prefill", len(batch.token_ids), batch.block_tables.size)
        return self.device.run(self._model, batch, shape)

    def __call__(self, batch):
        hidden = self.run(batch)
        self.device.fetch([])
        if isinstance(self.device, PortableDevice):
            return hidden.states[batch.output_tokens.tolist()].float()
        values = torch.from_numpy(
            hidden.states.data[hidden.outputs.argsort(), : hidden.states.width]
        )
        return values.view(torch.bfloat16).float() if values.dtype == torch.uint16 else values


def both_rigs(options, table, build):
    """The cpu device, and the portable one in float32."""
    narrow_cache = options.cache_dtype == torch.float8_e4m3fn
    cache_dtype = options.cache_dtype if narrow_cache else torch.float32
    exact = replace(options, dtype=torch.float32, cache_dtype=cache_dtype)
    return Rig(CpuDevice, options, table, build), Rig(PortableDevice, exact, table, build)


def assert_close(actual, expected, dtype, slack=1):
    tolerance = slack * (1e-2 if dtype == torch.bfloat16 else 1e-5)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())
