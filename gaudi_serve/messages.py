"""The values that cross a process boundary.

    frontend ──Request, Abort──▶ scheduler ──StepPlan──▶ worker
    frontend ◀──────Event─────── scheduler ◀─StepResult── worker

A *position* counts from a request's first prompt token. A *seat* is the number, below
`max_num_seqs`, under which a worker keeps one request's state.
"""

from enum import StrEnum

from msgspec import Struct

from gaudi_serve.buckets.shapes import Buckets, DecodeBucket, PrefillBucket

# The worker holds the next plan while it runs one, so it never waits for the scheduler.
MAX_PLANS_IN_FLIGHT = 2


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How a worker picks a request's tokens. The frontend has checked every field."""

    max_tokens: int  # 0 only reads the prompt
    seed: int  # below 2**32
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    end_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each one
    prompt_logprobs: int | None = None
    grammar: str | None = None  # in llguidance's format
    adapter: int | None = None  # an index into the `lora_modules` setting


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own odds at one position, before penalties, masks and temperature."""

    logprob: float
    top_token_ids: list[int]  # likeliest first
    top_logprobs: list[float]


# Frontend to scheduler


class Request(Struct, frozen=True, omit_defaults=True, tag=True):
    """A request's whole state, so that it can start again anywhere."""

    id: str
    token_ids: list[int]  # the prompt, then any tokens that were already generated
    num_prompt_tokens: int
    sampling: Sampling
    cache_salt: bytes = b""  # requests share cached blocks only under one salt
    account: str = ""  # stands for the API key, and does not reveal it
    user: str = ""
    priority: int = 0  # lower goes first, within one tenant
    was_queued: bool = False  # a scheduler took it before, so none may refuse it as overload


class Abort(Struct, frozen=True, tag=True):
    request_id: str
    reason: FinishReason = FinishReason.ABORT  # STOP when the frontend met a stop string


# Scheduler to frontend


class Queued(Struct, frozen=True, array_like=True, tag=True):
    """The queue took the request, so it will not be refused as overload."""

    request_id: str


class Started(Struct, frozen=True, array_like=True, tag=True):
    """The request reached a worker for the first time."""

    request_id: str
    num_cached_tokens: int


class PromptScored(Struct, frozen=True, array_like=True, tag=True):
    """Logprobs of consecutive prompt tokens. A request that starts again may repeat them."""

    request_id: str
    position: int  # of the first; at least 1, since nothing predicts token 0
    logprobs: list[Logprobs]


class Token(Struct, frozen=True, array_like=True, tag=True):
    request_id: str
    position: int
    token_id: int
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None


class PromptRead(Struct, frozen=True, array_like=True, tag=True):
    """The end of a request that asked for no tokens."""

    request_id: str


class Fault(StrEnum):
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class Failed(Struct, frozen=True, array_like=True, tag=True):
    request_id: str
    fault: Fault
    message: str
    retry_after_s: int | None = None


Event = Queued | Started | PromptScored | Token | PromptRead | Failed


def is_last(event: Event) -> bool:
    """Whether the event ends its request."""
    if isinstance(event, Token):
        return event.finish_reason is not None
    return isinstance(event, PromptRead | Failed)


# Scheduler to worker


class Admission(Struct, frozen=True, array_like=True):
    """Gives a seat to a request, in place of whichever had it."""

    seat: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling


class BlockGrant(Struct, frozen=True, array_like=True):
    """Blocks to append to a seat's table, cached ones included."""

    seat: int
    block_ids: list[int]


class Chunk(Struct, frozen=True, array_like=True):
    """Known tokens to prefill. The chunk that reaches the last of them samples the next."""

    seat: int
    start: int
    num_tokens: int


class StepPlan(Struct, frozen=True, tag=True):
    """One step of one worker. Plans carry changes only, and run once and in order.

    A plan is made before the previous one's tokens are known. So a decode names only its seat:
    the worker feeds back the token that it sampled, and skips a seat whose request has ended.

    A decode yields several tokens if the worker guessed right. The plans in flight know nothing of
    that, so a guess leaves room for one token of each: in the seat's blocks, and before
    `long_context_start`.
    """

    number: int
    admissions: list[Admission]
    grants: list[BlockGrant]
    chunks: list[Chunk]
    decodes: list[int]
    prefill_bucket: PrefillBucket | None  # None exactly when there are no chunks
    decode_bucket: DecodeBucket | None


# Worker to scheduler


class Progress(Struct, frozen=True):
    """How far a worker is with its start."""

    stage: str  # "download", "load" or "warm-up"
    done: int
    total: int
    seconds_left: float | None = None


class WorkerSpec(Struct, frozen=True):
    """What a warm worker can run."""

    fingerprint: str  # of the model and of every setting that changes its output
    num_blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    buckets: Buckets
    static_shapes: bool  # it pays for a bucket's padding, and runs prefill and decode apart
    # LongRoPE: a request admitted with more tokens than this has other KV at every position. So
    # the two kinds share no block, and a short one is admitted anew before it computes this
    # position.
    long_context_start: int | None = None


class SeatToken(Struct, frozen=True, array_like=True):
    seat: int
    token_id: int
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None


class SeatScores(Struct, frozen=True, array_like=True):
    seat: int
    position: int
    logprobs: list[Logprobs]


class SeatFailure(Struct, frozen=True, array_like=True):
    """The request has ended, and the blocks that it wrote must not be reused as a prefix."""

    seat: int
    message: str


class StepResult(Struct, frozen=True, omit_defaults=True, tag=True):
    number: int
    tokens: list[SeatToken]  # those of one seat lie together, in order
    scores: list[SeatScores] = []
    failures: list[SeatFailure] = []
    deferred: list[int] = []  # seats to preempt, since their grammar is still being compiled
    num_guessed_tokens: int = 0
    num_compiles: int = 0  # during this step; after warm-up, any is a bug
    num_cpu_fallbacks: int = 0
