"""A scheduler with toy workers and a clock that tests move by hand."""

from collections import Counter, defaultdict, deque

from gaudi_serve.messages import Failed, Request, Sampling, Started, Token
from gaudi_serve.scheduler import Scheduler
from tests.support.toy_worker import CrashError, ToyWorker, toy_spec


def toy_request(name, prompt, max_tokens=4, *, sampling=None, **fields):
    prompt = list(prompt)
    return Request(name, prompt, len(prompt), Sampling(max_tokens, 0, **(sampling or {})), **fields)


def check_books(scheduler):
    """Each block has as many holders as seats list it, and each job is in one place."""
    roster = scheduler.roster
    assert len(roster.jobs) == len(roster.seats) + len(roster.queue)
    assert len(roster.seats) == sum(len(worker.seats) for worker in roster.workers.values())
    for worker in roster.workers.values():
        held = Counter(block for seat in worker.seats.values() for block in seat.block_ids)
        assert {b: n for b, n in enumerate(worker.pool._num_holders) if n} == held
        assert worker.pool.num_used == len(held)
        assert worker.unwritten <= held.keys()
        assert worker.backlog == sum(
            s.num_admitted - s.num_planned for s in worker.prefilling.values()
        )
    if scheduler.is_idle:
        assert not roster.queue.num_tokens
        assert not roster.queue._root.children


class ToyCluster:
    def __init__(self, settings=None, num_workers=1, **spec):
        self.now = 0.0
        self.spec = toy_spec(**spec)
        self.scheduler = Scheduler(
            settings, model_name="toy", adapter_names=("poet", "lawyer"), clock=lambda: self.now
        )
        self.workers = {}
        self.in_flight = defaultdict(deque)
        self.plans = []
        self.events = defaultdict(list)
        for number in range(num_workers):
            self.add_worker(f"w{number}")

    def add_worker(self, name):
        self.workers[name] = ToyWorker(self.spec)
        self.scheduler.add_worker(name, self.spec)

    def kill(self, name):
        del self.workers[name]
        self.in_flight.pop(name, None)
        self.scheduler.remove_worker(name)
        self.collect()

    def submit(self, *args, **kwargs):
        request = toy_request(*args, **kwargs)
        self.scheduler.submit(request)
        self.collect()
        return request

    def send_plans(self):
        for name, plan in self.scheduler.plan_all():
            self.in_flight[name].append(plan)
            self.plans.append(plan)
        self.collect()

    def step(self, times=1, seconds=0.01):
        """Each worker runs one of its two plans. One that crashes is replaced."""
        for _ in range(times):
            self.send_plans()
            self.now += seconds
            for name in [name for name in self.workers if self.in_flight[name]]:
                try:
                    self.scheduler.commit(
                        name, self.workers[name].step(self.in_flight[name].popleft())
                    )
                except CrashError:
                    self.kill(name)
                    self.add_worker(name + "'")
            self.collect()

    def run(self, max_steps=20_000):
        for num_steps in range(max_steps):
            if self.scheduler.is_idle:
                check_books(self.scheduler)
                return num_steps
            self.step()
        raise AssertionError("the scheduler never became idle")

    def collect(self):
        for event in self.scheduler.take_events():
            self.events[event.request_id].append(event)

    def output(self, name):
        return [event.token_id for event in self.events[name] if isinstance(event, Token)]

    def failure(self, name):
        return next((event for event in self.events[name] if isinstance(event, Failed)), None)

    def num_cached(self, name):
        return next(e.num_cached_tokens for e in self.events[name] if isinstance(e, Started))

    def num_prefilled(self):
        return sum(chunk.num_tokens for plan in self.plans for chunk in plan.chunks)

    def running(self):
        workers = self.scheduler.status()["workers"]
        return {name: worker["running"] for name, worker in workers.items()}
