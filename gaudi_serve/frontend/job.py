"""The generations that one call asked for, and the engine that runs them."""

from collections.abc import Callable

from gaudi_serve.frontend.engine import Engine
from gaudi_serve.frontend.generation import Generation, Prompt, Usage
from gaudi_serve.messages import Failed, FinishReason


def _ignore() -> None:
    pass


class Job:
    def __init__(self, prompts: list[Prompt]) -> None:
        self.prompts = prompts
        self.generations: list[Generation] = []  # each prompt's choices in turn
        self.failure: Failed | None = None  # the first
        self._changed: dict[Generation, None] = {}  # a set that keeps its order
        self._num_queued = self._num_ended = 0
        self._engine: Engine | None = None
        self._on_change: Callable[[], object] = _ignore

    def start(self, engine: Engine, on_change: Callable[[], object]) -> None:
        """`on_change` is called when a generation is queued, has something to take, or ends."""
        self._engine = engine
        self._on_change = on_change
        for generation in self.generations:
            engine.submit(generation)

    @property
    def has_begun(self) -> bool:
        """Whether there is output, and none of the job can still be refused as overload."""
        return bool(self._changed) and self._num_queued == len(self.generations)

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    @property
    def has_ended(self) -> bool:
        return self._num_ended == len(self.generations)

    def take_changed(self) -> list[Generation]:
        """The generations that have gained tokens or ended since the last call."""
        changed = list(self._changed)
        self._changed.clear()
        return changed

    def abort(self) -> None:
        """End whatever is still running."""
        for generation in self.generations:
            generation.end(FinishReason.ABORT)

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.generations[:: len(self.generations) // len(self.prompts)]
        return Usage(
            sum(len(prompt.token_ids) for prompt in self.prompts),
            sum(generation.num_cached_tokens or 0 for generation in firsts),
            sum(len(generation.token_ids) for generation in self.generations),
        )

    def note_queued(self) -> None:
        self._num_queued += 1
        if self._changed:
            self._on_change()

    def note_output(self, generation: Generation) -> None:
        self._changed[generation] = None
        self._on_change()

    def note_end(self, generation: Generation, is_running: bool) -> None:
        if is_running and self._engine:
            is_stop = generation.finish_reason is FinishReason.STOP
            self._engine.abort(generation.id, FinishReason.STOP if is_stop else FinishReason.ABORT)
        self._num_ended += 1
        self.failure = self.failure or generation.failure
        self.note_output(generation)
        if self.has_ended:
            self._on_change = _ignore  # which may well refer to this job
