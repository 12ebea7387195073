"""Seeded schedules of a whole cluster, in which any link may lag or break and anything may die."""

from collections import Counter, deque
from itertools import count
from random import Random

import pytest

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.frontend.generation import Generation, Prompt
from gaudi_serve.frontend.params import SamplingParams
from gaudi_serve.messages import Abort, FinishReason, Request, Sampling
from gaudi_serve.scheduler import Scheduler
from tests.support.toy_cluster import check_books
from tests.support.toy_worker import CRASH, NAN, CrashError, ToyWorker, expected_output, toy_spec

PARAMS = SamplingParams()
SETTINGS = QueueSettings(stall_timeout_s=1)


class Link:
    """Messages arrive in order, after any delay, until the link breaks and loses the rest."""

    def __init__(self, name, peer):
        self.name, self.peer = name, peer
        self.down, self.up = deque(), deque()
        self.is_broken = self.is_hung = False


class Ingress:
    """Hosts the frontend's real replay state, for which it is also the owner and detokenizer."""

    def __init__(self):
        self.open = {}
        self.link = None

    def note_end(self, generation, is_running):
        del self.open[generation.id]
        if is_running:
            self.link.up.append(Abort(generation.id))

    def note_queued(self): ...
    def note_output(self, generation): ...

    def add(self, token_id):
        return ""

    def flush(self):
        return ""


class Simulation:
    def __init__(self, seed, fault_rate):
        self.random = random = Random(seed)
        self.fault_rate = fault_rate
        self.spec = toy_spec(
            num_blocks=random.choice([8, 9, 14, 40]),
            max_model_len=32,
            max_num_seqs=random.choice([1, 3, 14]),
            max_num_batched_tokens=random.choice([3, 8, 32]),
            static_shapes=random.random() < 0.5,
            long_context_start=random.choice([None, None, 14]),
        )
        self.now = 0.0
        self.names = count()
        self.seen = Counter()
        self.unsent = [self.random_request(str(i)) for i in range(random.randint(1, 16))]
        self.sent = []
        self.start_scheduler()
        for _ in range(random.randint(1, 3)):
            self.connect_worker()
        self.ingresses = [self.connect_ingress(Ingress()) for _ in range(2)]

    def random_request(self, name):
        random = self.random
        prompt = [random.randrange(2)] * random.choice([0, 4, 9, 16])
        prompt += random.choices(range(3), k=random.randint(1, 9))
        if random.random() < 0.08:
            prompt[random.randrange(len(prompt))] = random.choice([CRASH, NAN, NAN])
        sampling = Sampling(
            max_tokens=random.choice([0, 1, 3, 9, 30]),
            seed=random.randrange(3),
            end_token_ids=(7, 8, 9),
            prompt_logprobs=random.choice([None] * 5 + [0]),
            grammar=random.choice([None] * 8 + ["json"]),
            adapter=random.choice([None] * 5 + [1]),
        )
        account, user, priority = random.choice("aaab"), random.choice("xxy"), random.randrange(2)
        return Request(name, prompt, len(prompt), sampling, b"", account, user, priority)

    def start_scheduler(self):
        self.scheduler = Scheduler(SETTINGS, clock=lambda: self.now)
        self.links, self.owners = [], {}

    def connect_worker(self):
        link = Link(f"w{next(self.names)}", ToyWorker(self.spec, self.random.random() < 0.5))
        self.links.append(link)
        self.scheduler.add_worker(link.name, self.spec)

    def connect_ingress(self, ingress):
        ingress.link = Link(f"i{next(self.names)}", ingress)
        ingress.link.up.extend(generation.request for generation in ingress.open.values())
        self.links.append(ingress.link)
        return ingress

    def run(self):
        for _ in range(50_000):
            if not (self.unsent or any(i.open for i in self.ingresses)) and self.scheduler.is_idle:
                return self.check()
            roll = self.random.random()
            if roll < self.fault_rate:
                self.inject_fault()
            elif roll < 0.25 and self.unsent:
                self.send_request()
            elif roll < 0.5:
                self.run_scheduler()
            else:
                self.advance(self.random.choice(self.links))
        raise AssertionError("some request never ended")

    def send_request(self):
        request, ingress = self.unsent.pop(), self.random.choice(self.ingresses)
        generation = Generation(ingress, 0, Prompt(request.token_ids), request, PARAMS, ingress)
        ingress.open[request.id] = generation
        ingress.link.up.append(request)
        self.sent.append((request, generation))

    def run_scheduler(self):
        self.now += 0.001
        by_name = {link.name: link for link in self.links}
        for name, plan in self.scheduler.plan_all():
            by_name[name].down.append(plan)
        for event in self.scheduler.take_events():
            self.owners[event.request_id].down.append(event)
        if self.random.random() < 0.1:
            check_books(self.scheduler)

    def advance(self, link):
        if link.is_broken:
            if self.random.random() < 0.3:
                self.notice_loss(link)
        elif link.is_hung:
            self.wait_for_stall(link)
        elif isinstance(link.peer, ToyWorker):
            self.advance_worker(link)
        else:
            self.advance_ingress(link)

    def advance_worker(self, link):
        if link.down and self.random.random() < 0.8:
            try:
                link.up.append(link.peer.step(link.down.popleft()))
            except CrashError:
                link.is_broken = True
        if link.up and self.random.random() < 0.8:
            self.scheduler.commit(link.name, link.up.popleft())
        worker = self.scheduler.roster.workers[link.name]
        if worker.is_draining and self.scheduler.is_drained(link.name):
            self.notice_loss(link)

    def advance_ingress(self, link):
        for _ in range(self.random.randint(0, len(link.down))):
            event = link.down.popleft()
            if generation := link.peer.open.get(event.request_id):
                generation.receive(event)
        for _ in range(self.random.randint(0, len(link.up))):
            match link.up.popleft():
                case Abort(request_id):
                    self.scheduler.abort(request_id)
                case request:
                    self.owners[request.id] = link
                    self.scheduler.submit(request)

    def wait_for_stall(self, link):
        """Time leaps, so any worker with a plan in flight looks hung."""
        if self.scheduler.roster.workers[link.name].flights:
            self.now += 20
            stalled = self.scheduler.tick()
            self.seen["stalls"] += len(stalled)
            for other in [other for other in self.links if other.name in stalled]:
                self.notice_loss(other)

    def notice_loss(self, link):
        self.links.remove(link)
        if isinstance(link.peer, ToyWorker):
            self.scheduler.remove_worker(link.name)
            self.connect_worker()
        else:
            for request_id in [r for r, owner in self.owners.items() if owner is link]:
                self.scheduler.abort(request_id)

    def inject_fault(self):
        workers = [link for link in self.links if isinstance(link.peer, ToyWorker)]
        worker, ingress = self.random.choice(workers), self.random.choice(self.ingresses)
        fault = self.random.choice(
            ["kill", "hang", "drain", "scheduler", "cut", "ingress", "abort"]
        )
        self.seen[fault] += 1
        if fault == "kill":
            worker.is_broken = True
        elif fault == "hang":
            worker.is_hung = True
        elif fault == "drain" and not worker.is_hung:
            self.scheduler.drain_worker(worker.name)
        elif fault == "scheduler":
            self.start_scheduler()
            for _ in workers:
                self.connect_worker()
            for each in self.ingresses:
                self.connect_ingress(each)
        elif fault in ("cut", "ingress"):
            ingress.link.is_broken = True
            for generation in list(ingress.open.values()) if fault == "ingress" else []:
                generation.end(FinishReason.ABORT)
            self.connect_ingress(ingress)
        elif fault == "abort" and ingress.open:
            self.random.choice(list(ingress.open.values())).end(FinishReason.ABORT)

    def check(self):
        check_books(self.scheduler)
        for request, generation in self.sent:
            self.check_request(request, generation)
        tally = self.scheduler.tally
        self.seen.update(preemptions=tally.num_preemptions, hits=tally.num_prefix_hits)
        self.seen.update(guesses=tally.num_right_guesses)
        return self.seen

    def check_request(self, request, generation):
        expected = expected_output(request, self.spec)
        assert generation.token_ids == expected[: len(generation.token_ids)]
        self.seen[generation.finish_reason] += 1
        if generation.finish_reason is FinishReason.ABORT:
            return
        if {CRASH, NAN} & set(request.token_ids):
            assert generation.failure
            assert not generation.token_ids
        elif generation.failure:  # only bad luck, with a worker lost while it ran alone
            assert "workers died" in generation.failure.message
            assert self.seen["kill"] or self.seen["hang"]
        else:
            assert generation.token_ids == expected
            if request.sampling.prompt_logprobs is not None:
                scored = [-score.logprob for score in generation.prompt_logprobs]
                assert scored == request.token_ids[1:]


def run_schedules(seeds, fault_rate):
    seen = Counter()
    for seed in seeds:
        try:
            seen += Simulation(seed, fault_rate).run()
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    return seen


def test_every_request_ends_once_with_its_own_tokens_under_tight_memory():
    seen = run_schedules(range(600), fault_rate=0)
    assert min(seen["preemptions"], seen["hits"], seen["stop"], seen["length"], seen["error"]) > 100
    assert seen["guesses"] > 100


@pytest.mark.parametrize("fault_rate", [0.01, 0.04])
def test_each_position_arrives_once_and_no_block_leaks_whatever_dies(fault_rate):
    seen = run_schedules(range(1000, 2000), fault_rate)
    kinds = ["kill", "stalls", "drain", "scheduler", "cut", "ingress", "preemptions"]
    assert min(seen[kind] for kind in kinds) > 50
    assert seen["error"] < 0.15 * (seen["stop"] + seen["length"])
