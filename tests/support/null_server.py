"""A real cluster around workers that compute nothing, with a real model's tokenizer.

python -m tests.support.null_server SETTINGS_AS_JSON [--behind-proxy]
"""

import json
import sys
import threading
from contextlib import contextmanager

from tests.support.server import Service, announced_url, run_process, wait_for

CRASH, HANG = [7] * 7, [8] * 8  # prompts that do this to any worker


@contextmanager
def run_null_server(model, behind_proxy=False, **settings):
    settings = json.dumps({"model": str(model), "device": "portable"} | settings)
    flags = ["--behind-proxy"] if behind_proxy else []
    with run_process([sys.executable, "-m", __name__, settings, *flags]) as (process, log):
        service = Service(announced_url(process, log), str(model))
        service.process, service.log = process, log
        wait_for(lambda: process.poll() or service.is_healthy())
        yield service


def _worker_class():
    from gaudi_serve.actors.worker import WorkerReplica
    from tests.support.null_executor import NullExecutor

    class Executor(NullExecutor):
        def step(self, plan):
            for admission in plan.admissions:
                if admission.token_ids == CRASH:
                    raise RuntimeError("a kernel fails on this prompt")
                if admission.token_ids == HANG:
                    threading.Event().wait()
            return super().step(plan)

    class NullWorker(WorkerReplica):
        def open_executor(self):
            from gaudi_serve.models.checkpoint import Checkpoint

            checkpoint = Checkpoint.open(self._settings)
            token_id = checkpoint.tokenizer.encode(" the")[-1]
            return Executor(token_id, checkpoint, self._settings.max_num_seqs)

    return NullWorker


def _main():
    from gaudi_serve.cluster.embedded import confine_ray, embedded_ray

    confine_ray()
    from ray import serve

    from gaudi_serve.cluster.application import build_application
    from gaudi_serve.cluster.listening import reserve
    from gaudi_serve.config import ServerSettings

    settings = ServerSettings.parse(json.loads(sys.argv[1]))
    is_proxied = "--behind-proxy" in sys.argv
    with embedded_ray({}, num_processes=4):
        with reserve("127.0.0.1", 0) as endpoint:
            options = {"http_options": endpoint._asdict()} if is_proxied else {}
        serve.start(proxy_location="HeadOnly" if is_proxied else "Disabled", **options)
        application = build_application(
            settings, [], None if is_proxied else endpoint, _worker_class()
        )
        serve.run(application, route_prefix="/" if is_proxied else None)
        print(f"serving nothing at {endpoint.url}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    _main()
