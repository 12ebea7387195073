"""Tries each grammar in a process of its own, before a worker may see it.

llguidance recurses along a grammar's references, so a long chain of them overflows the stack and
ends the process. A trial has less stack than a worker, and a limit on its time and memory.

The two sides exchange lines of JSON: first the tokenizer, then a grammar and its error in turn.
"""

import json
import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from queue import LifoQueue
from typing import Any

from gaudi_serve.grammar import Grammars, TokenizerSpec

MAX_CPU_SECONDS = 2.0
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # a worker's threads have at least twice this
_NUM_PROCESSES = 4  # so that a slow grammar does not hold up a quick one
_NUM_KEPT = 128


class GrammarTrials:
    """Any thread may use it. A process starts when it is first needed."""

    def __init__(self, describe_tokenizer: Callable[[], TokenizerSpec]) -> None:
        self._describe_tokenizer = describe_tokenizer
        self._idle: LifoQueue[_Process | None] = LifoQueue()
        for _ in range(_NUM_PROCESSES):
            self._idle.put(None)
        self.find_error = lru_cache(_NUM_KEPT)(self._find_error)

    def _find_error(self, grammar: str) -> str:
        """Why the grammar is unusable, or "" if it is not. Raises ValueError if it ended its trial.

        That verdict is not kept, since something else may have ended the process.
        """
        process, usable = self._idle.get(), None
        try:
            if process is None or not process.is_alive:
                process = _Process(self._describe_tokenizer())
            error = process.ask(grammar)
            usable = process
            return error
        finally:
            self._idle.put(usable)


class _Process:
    def __init__(self, tokenizer: TokenizerSpec) -> None:
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        self._child: Any = subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its input closes
        )
        weakref.finalize(self, _end, self._child)
        if error := self.ask(tokenizer):
            raise ValueError(f"llguidance cannot read this model's tokenizer: {error}")

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, value: Any) -> str:
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(value).encode() + b"\n")
            self._child.stdin.flush()
        if not (answer := self._child.stdout.readline()):
            raise ValueError("it is too large, or its references are nested too deeply")
        error: str = json.loads(answer)
        return error


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.communicate()


def serve() -> None:
    """The trial process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    try:
        grammars = Grammars(TokenizerSpec(*json.loads(input())))
    except ValueError as error:
        print(json.dumps(str(error)), flush=True)
        return
    print('""', flush=True)
    threading.stack_size(_STACK_BYTES)
    trials = threading.Thread(target=_answer, args=[grammars])
    trials.start()
    trials.join()


def _answer(grammars: Grammars) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # its signal ends the process
        print(json.dumps(_plain(grammars.compile(json.loads(line)).get_error())), flush=True)


def _plain(error: str) -> str:
    """Without the places and excerpts, which are of a grammar that the user has not seen."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    return re.sub(r"^(at )?\d+\(\d+\): |\n +\d+ \|.*|\n<non-verbose/>", "", error, flags=re.DOTALL)
