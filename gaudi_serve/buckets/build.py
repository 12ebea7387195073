from gaudi_serve.buckets.shapes import Buckets, DecodeBucket, PrefillBucket, ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings


def _doubling(low: int, high: int) -> list[int]:
    return sorted({min(low << i, high) for i in range(high.bit_length() + 1)})


def build_buckets(settings: BucketSettings, limits: ShapeLimits) -> Buckets:
    per_request = -(-limits.max_model_len // limits.block_size)
    prefill = {
        PrefillBucket(tokens, blocks)
        for tokens in _doubling(32, limits.max_num_batched_tokens)
        for blocks in [0, *_doubling(4, per_request)]
    }
    decode = {
        DecodeBucket(rows, blocks)
        for rows in _doubling(1, min(limits.max_num_seqs, limits.max_num_batched_tokens))
        for blocks in _doubling(2 * rows, min(rows * per_request, limits.num_blocks))
    }
    return Buckets(tuple(sorted(prefill)), tuple(sorted(decode)))
