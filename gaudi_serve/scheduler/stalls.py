"""Tells a stuck worker from a busy one, by whether its steps finish."""

_PATIENCE = 4  # times what a step is expected to take
_FIRST_STEP_PATIENCE = 10  # times the timeout, while nothing is known of the worker's speed


class StallWatch:
    """A large model on a CPU may need a minute for a step, so the worker's own pace counts too."""

    def __init__(self) -> None:
        self.progress_at = 0.0  # when it last finished a step, or got one after being idle
        self._latest: dict[int, tuple[int, float]] = {}  # work and seconds, by order of magnitude

    def finish_step(self, work: int, now: float) -> None:
        self._latest[work.bit_length()] = (work, now - self.progress_at)
        self.progress_at = now

    def is_overdue(self, work: int, now: float, timeout_s: float) -> bool:
        # Time grows with work, but no faster, so each earlier step gives a bound.
        bounds = (seconds * max(1, work / done) for done, seconds in self._latest.values())
        allowed_s = _PATIENCE * min(bounds) if self._latest else _FIRST_STEP_PATIENCE * timeout_s
        return now - self.progress_at > max(timeout_s, allowed_s)
