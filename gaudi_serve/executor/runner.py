"""One rank's model on its device: loaded, given a cache and warmed up."""

from collections.abc import Callable
from pathlib import Path

import torch

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import Buckets, ShapeLimits
from gaudi_serve.config import BucketSettings, EngineSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.executor import warm_up
from gaudi_serve.executor.cache_size import count_blocks
from gaudi_serve.executor.ranks import RankGroup
from gaudi_serve.kernels.interface import Activations, Batch, Device, DeviceOptions, Shape
from gaudi_serve.messages import Progress, WorkerSpec
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder


class Runner:
    """Every rank starts alike and in step. After that, rank 0 leads and the others follow."""

    def __init__(
        self,
        settings: EngineSettings,
        device_type: type[Device],
        rank: int,
        rendezvous: Path | None,
        on_progress: Callable[[Progress], None],
    ) -> None:
        num_ranks = settings.tensor_parallel_size
        if num_ranks > 1 and rendezvous is None:
            raise StartupError("tensor_parallel_size needs a cluster: use `gaudi-serve serve`")
        self.checkpoint = Checkpoint.open(settings)
        self._settings = settings
        self._options = _device_options(settings, device_type, self.checkpoint, rank)
        self.device = device_type(self._options)
        # A device that needs no buckets still gets its steps in those that the user chose.
        has_chosen_buckets = settings.model_fields_set & BucketSettings.model_fields.keys()
        self._static_shapes = self.device.static_shapes or bool(has_chosen_buckets)
        self.num_guessing_rows = self._count_guessing_rows()
        self._group = None
        if num_ranks > 1 and rendezvous:
            self._group = RankGroup(device_type.collective_backend, rank, num_ranks, rendezvous)
        self.model = Decoder(
            self.checkpoint,
            self.device.kernels,
            rank=rank,
            num_ranks=num_ranks,
            on_progress=on_progress,
        )
        self.spec = self._warm_up(on_progress)

    def run(self, batch: Batch, shape: Shape | None) -> Activations:
        shape = shape if self.device.static_shapes else None
        if self._group:
            self._group.announce(batch, shape)
        return self.device.run(self.model, batch, shape)

    def follow(self) -> None:
        assert self._group
        while announced := self._group.listen():
            self.device.run(self.model, *announced)
            self.device.fetch([])
        self._group.close()

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.announce_end()
            group.close()

    def _count_guessing_rows(self) -> int:
        """Guesses fill a pass of decodes up to so many rows."""
        wanted = self._settings.prompt_lookup
        # A bucket has one token of each request, and with experts more rows read more weights.
        if self._static_shapes or self.checkpoint.architecture.experts:
            num_rows = 1
        else:
            num_rows = min(self.device.num_free_rows, self._options.max_num_batched_tokens)
        if wanted and num_rows == 1:
            raise StartupError(
                "prompt_lookup needs the cpu device, no experts in the model, and no bucket setting"
            )
        return 1 if wanted is False else num_rows

    def _warm_up(self, on_progress: Callable[[Progress], None]) -> WorkerSpec:
        if self.device.compiles_shapes:
            # The largest passes run on a cache of one block, so the real one leaves them room.
            self._allocate(1)
            for largest in warm_up.largest_shapes(self._buckets(self._fit_cache())):
                self._rehearse(largest)
        limits = self._fit_cache()
        buckets = self._buckets(limits)
        self._allocate(limits.num_blocks)
        for shape in warm_up.with_progress(warm_up.shapes_for(self.device, buckets), on_progress):
            self._rehearse(shape)
        return WorkerSpec(
            fingerprint=self._options.fingerprint,
            buckets=buckets,
            static_shapes=self._static_shapes,
            long_context_start=self.checkpoint.long_context_start,
            **limits._asdict(),
        )

    def _rehearse(self, shape: Shape | None) -> None:
        hidden = self.device.run(self.model, warm_up.ONE_TOKEN, shape)
        rows = warm_up.sampler_variants(self.checkpoint.vocab_size)
        samples = rows if self._options.rank == 0 else []
        self.device.fetch([self.device.sample(hidden, self.model.head, row) for row in samples])

    def _fit_cache(self) -> ShapeLimits:
        options = self._options
        spare_bytes, default_bytes = (
            self.device.spare_memory_bytes(),
            self.device.default_cache_bytes,
        )
        if self._group:  # ranks may differ in memory and in cores, but must have the same blocks
            spare_bytes = self._group.minimum(spare_bytes)
            default_bytes = default_bytes and self._group.minimum(default_bytes)
        num_blocks = count_blocks(
            options,
            self.model.num_cached_values_per_token,
            spare_bytes=spare_bytes,
            asked_bytes=self._settings.kv_cache_memory_bytes,
            default_bytes=default_bytes,
        )
        return ShapeLimits(
            options.block_size,
            num_blocks,
            options.max_model_len,
            options.max_num_seqs,
            options.max_num_batched_tokens,
        )

    def _buckets(self, limits: ShapeLimits) -> Buckets:
        return build_buckets(self._settings, limits)

    def _allocate(self, num_blocks: int) -> None:
        for attention in self.model.attentions:
            attention.allocate(num_blocks)


def _device_options(
    settings: EngineSettings, device_type: type[Device], checkpoint: Checkpoint, rank: int
) -> DeviceOptions:
    dtype = getattr(torch, settings.dtype_name)
    cache_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype
    return DeviceOptions(
        dtype=dtype,
        cache_dtype=cache_dtype,
        block_size=settings.block_size or device_type.default_block_size,
        max_model_len=checkpoint.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=(
            settings.max_num_batched_tokens or device_type.default_max_num_batched_tokens
        ),
        fingerprint=f"{checkpoint.fingerprint}-{dtype}-{cache_dtype}".replace("torch.", ""),
        rank=rank,
        num_ranks=settings.tensor_parallel_size,
    )
