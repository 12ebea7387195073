"""Generation in this process, with the cluster's frontend, scheduler and executor but no Ray."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from threading import RLock
from typing import Any, Protocol, Self

from tqdm.auto import tqdm

from gaudi_serve.config import EngineSettings
from gaudi_serve.frontend.chat import Chat
from gaudi_serve.frontend.checked import invalid
from gaudi_serve.frontend.conversation import Conversation
from gaudi_serve.frontend.generation import Prompt
from gaudi_serve.frontend.job import Job
from gaudi_serve.frontend.params import Prompts, SamplingParams
from gaudi_serve.frontend.reply_parser import Kind, Part, ReplyParser, joined
from gaudi_serve.frontend.results import Choice, Result
from gaudi_serve.local_engine import open_local
from gaudi_serve.messages import FinishReason

_PROGRESS_DELAY_S = 2


class PutStreamer(Protocol):
    def put(self, text: str, /) -> object: ...

    def end(self) -> object: ...


Streamer = Callable[[str], object] | PutStreamer  # returning true stops the generation
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Streamers = Streamer | Sequence[Streamer | None] | None


class Pipeline:
    """Each call runs its prompts as one continuous batch. Calls from several threads take turns."""

    def __init__(self, model: str, **settings: Any) -> None:
        parsed = EngineSettings.parse({"model": str(model), **settings})
        self._frontend, self._engine = open_local(parsed)
        self._chat: Chat | None = None
        self._lock = RLock()

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        params: Params = None,
        *,
        streamer: Streamers = None,
        adapter: str | Sequence[str | None] | None = None,
        chats: Sequence[Chat] | None = None,
    ) -> list[Result]:
        """A result for each prompt. The other arguments take one value for all, or one for each.

        After `start_chat`, a prompt is the user's next turn. With `chats`, each prompt is the next
        turn of its own.
        """
        with self._lock, _ending(streamer):
            inputs = Prompts.parse({"prompt": prompts}).each()
            each_params = _each_params(params, len(inputs))
            if chats is None and self._chat and inputs and isinstance(inputs[0], str):
                chats = [self._chat]
            if chats is not None:
                return self._take_turns(chats, inputs, each_params, streamer, adapter)
            encoded = list(map(self._frontend.text_prompt, inputs, each_params))
            return self._run(encoded, each_params, streamer, adapter)

    def chat(
        self,
        conversations: Messages | Sequence[Messages],
        params: Params = None,
        *,
        streamer: Streamers = None,
        adapter: str | Sequence[str | None] | None = None,
        **options: Any,
    ) -> list[Result]:
        """A reply to each list of messages. `options` are a chat request's, such as `tools`."""
        with self._lock, _ending(streamer):
            if unknown := options.keys() - Conversation.model_fields.keys():
                raise invalid(min(unknown), "there is no such option")
            is_one = bool(conversations) and isinstance(conversations[0], Mapping)
            parsed = [
                Conversation.parse({**options, "messages": messages})
                for messages in ([conversations] if is_one else conversations)
            ]
            each_params = _each_params(params, len(parsed))
            prompts = list(map(self._frontend.chat_prompt, parsed, each_params))
            return self._run(prompts, each_params, streamer, adapter)

    def start_chat(self, system_message: str = "") -> Chat:
        """Begin the conversation that `generate` continues, in place of any earlier one."""
        self._chat = Chat(system_message)
        return self._chat

    def finish_chat(self) -> None:
        self._chat = None

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_turns(
        self,
        chats: Sequence[Chat],
        questions: list[Any],
        params: list[SamplingParams],
        streamer: Streamers,
        adapter: str | Sequence[str | None] | None,
    ) -> list[Result]:
        if not len(questions) == len(chats) == len(set(chats)):
            raise invalid("prompts", "a chat takes one prompt at a time")
        prompts = []
        for chat, question, one in zip(chats, questions, params, strict=True):
            conversation = Conversation.parse({"messages": chat.followed_by(question)})
            prompts.append(self._frontend.chat_prompt(conversation, one, chat.transcript))
        results = self._run(prompts, params, streamer, adapter)
        for chat, question, prompt, result in zip(chats, questions, prompts, results, strict=True):
            if not result.error:
                chat.record(question, prompt, result, self._frontend.vocabulary)
        return results

    def _run(
        self,
        prompts: list[Prompt],
        params: list[SamplingParams],
        streamer: Streamers,
        adapter: str | Sequence[str | None] | None,
    ) -> list[Result]:
        adapters = map(self._frontend.find_adapter, _for_each(adapter, len(prompts), "adapter"))
        if streamer is not None and not isinstance(streamer, Sequence):
            streamer = [streamer]  # one cannot serve several prompts
        streamers = _for_each(streamer, len(prompts), "streamer")
        runs = [
            _Run(self._frontend.job([prompt], one, adapter=index), receiver)
            for prompt, one, index, receiver in zip(
                prompts, params, adapters, streamers, strict=True
            )
        ]
        self._finish(runs, shows_progress=streamer is None)
        return [run.result() for run in runs]

    def _finish(self, runs: list["_Run"], shows_progress: bool) -> None:
        changed: dict[_Run, None] = {}
        running = set(runs)
        # With `disable=None`, the bar shows on a terminal only.
        bar = tqdm(total=len(runs), delay=_PROGRESS_DELAY_S, disable=not shows_progress or None)
        with bar, ExitStack() as aborts:
            for run in runs:
                aborts.callback(run.close)
                run.job.start(self._engine, partial(changed.setdefault, run))
            while running:
                self._engine.step()
                while changed:
                    run, _ = changed.popitem()
                    run.read()
                    if run.job.has_ended and run in running:
                        running.remove(run)
                        bar.update()


class _Run:
    """One prompt's job, and the text that it has given."""

    def __init__(self, job: Job, streamer: Streamer | None) -> None:
        if streamer is not None and len(job.generations) > 1:
            raise invalid("streamer", "it follows one choice, so n must be 1")
        self.job = job
        self._put: Any = getattr(streamer, "put", streamer)
        self._parsers = [ReplyParser(job.prompts[0].reply) for _ in job.generations]
        self._parts: list[list[Part]] = [[] for _ in job.generations]

    def read(self) -> None:
        if self._put is None and not self.job.has_ended:
            return  # text that is left to pile up costs nothing per token
        for generation in self.job.take_changed():
            is_last = generation.finish_reason is not None
            parts = self._parsers[generation.index].feed(generation.take().text, is_last)
            self._parts[generation.index] += parts
            if self._put is not None and (text := joined(parts, Kind.CONTENT)):
                put, self._put = self._put, None  # a streamer that raises is not called again
                should_stop, self._put = put(text), put
                if should_stop:
                    generation.end(FinishReason.ABORT)

    def close(self) -> None:
        self.job.abort()
        self.read()

    def result(self) -> Result:
        generations = self.job.generations
        return Result.gather(generations[0], list(map(Choice.of, generations, self._parts)))


def _ending(streamer: Streamers) -> ExitStack:
    """Ends each streamer once, however the call ends."""
    stack = ExitStack()
    streamers = streamer if isinstance(streamer, Sequence) else [streamer]
    for one in {id(one): one for one in streamers}.values():
        if end := getattr(one, "end", None):
            stack.callback(end)
    return stack


def _each_params(params: Params, count: int) -> list[SamplingParams]:
    return list(map(SamplingParams.parse, _for_each(params or SamplingParams(), count, "params")))


def _for_each(value: object, count: int, name: str) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise invalid(name, f"there are {len(value)} for {count} prompts")
    return list(value)
