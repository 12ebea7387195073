"""Makes any set of buckets right for a worker: none too large, and no shape left out."""

from gaudi_serve.buckets.shapes import Buckets, ShapeLimits


def clamp(buckets: Buckets, limits: ShapeLimits) -> Buckets:
    """Shrink each bucket that is larger than any pass of this worker."""
    prefill = []
    for tokens, blocks in buckets.prefill:
        blocks = min(blocks, limits.max_decode_blocks(limits.max_rows))
        prefill.append((min(tokens, limits.max_prefill_tokens(blocks)), blocks))
    decode = []
    for rows, blocks in buckets.decode:
        rows = min(rows, limits.max_rows)
        decode.append((rows, min(blocks, limits.max_decode_blocks(rows))))
    return Buckets.of(prefill, decode)


def missing(buckets: Buckets, limits: ShapeLimits) -> Buckets:
    """What to add, so that a full batch and a request of the full length can run."""
    rows, blocks = limits.max_rows, limits.max_request_blocks
    prefill = []
    while blocks and limits.max_prefill_tokens(blocks) < limits.max_num_batched_tokens:
        prefill.append((limits.max_prefill_tokens(blocks), blocks))
        blocks //= 2
    prefill.append((limits.max_num_batched_tokens, blocks))
    decode = [(rows, limits.max_decode_blocks(rows))]
    return Buckets.of(_uncovered(prefill, buckets.prefill), _uncovered(decode, buckets.decode))


def complete(buckets: Buckets, limits: ShapeLimits) -> Buckets:
    buckets = clamp(buckets, limits)
    added = missing(buckets, limits)
    return Buckets.of(buckets.prefill + added.prefill, buckets.decode + added.decode)


def _uncovered(
    shapes: list[tuple[int, int]], buckets: tuple[tuple[int, int], ...]
) -> list[tuple[int, int]]:
    return [s for s in shapes if not any(b[0] >= s[0] and b[1] >= s[1] for b in buckets)]
