"""Tells a stuck worker from a busy one, by whether its steps finish."""

_PATIENCE = 4  # times what a step is expected to take
_FIRST_STEP_PATIENCE = 10  # times the timeout, while nothing is known of the worker's speed
_MEMORY = 0.8  # one quick step proves little: its rows may have ended, and been skipped


class StallWatch:
    """A large model on a CPU may need a minute for a step, so the worker's own pace counts too."""

    def __init__(self) -> None:
        self.progress_at = 0.0  # when it last finished a step, or got one after being idle
        self._step_s: dict[int, float] = {}  # a recent slow time, by the bit length of the work

    def finish_step(self, work: int, now: float) -> None:
        size = work.bit_length()
        self._step_s[size] = max(now - self.progress_at, _MEMORY * self._step_s.get(size, 0))
        self.progress_at = now

    def is_overdue(self, work: int, now: float, timeout_s: float) -> bool:
        allowed_s = _FIRST_STEP_PATIENCE * timeout_s
        if self._step_s:
            size = work.bit_length()
            known = min((s for s in self._step_s if s >= size), default=max(self._step_s))
            # Twice the work takes at most twice as long.
            allowed_s = _PATIENCE * self._step_s[known] * 2 ** max(size - known, 0)
        return now - self.progress_at > max(timeout_s, allowed_s)
