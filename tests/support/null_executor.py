"""An executor that computes nothing, for tests and benchmarks of all that surrounds it."""

from gaudi_serve.buckets.shapes import Buckets
from gaudi_serve.messages import WorkerSpec
from gaudi_serve.scheduler.idle_worker import IdleWorker


class NullExecutor(IdleWorker):
    def __init__(self, token_id, checkpoint=None, max_num_seqs=8, max_model_len=8192):
        spec = WorkerSpec(
            fingerprint="null",
            num_blocks=max_num_seqs * max_model_len // 128,
            block_size=128,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=8192,
            buckets=Buckets((), ()),
            static_shapes=False,
        )
        super().__init__(spec, token_id)
        self.checkpoint = checkpoint

    def close(self):
        pass
