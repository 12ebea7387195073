"""Runs a workload against a server."""

import asyncio
import time
from random import Random

import uvloop

from gaudi_serve.bench.client import Reply, Target, send
from gaudi_serve.bench.report import Report, summarize
from gaudi_serve.bench.workloads import Workload


def run_workload(target: Target, workload: Workload, seed: int | None = None) -> Report:
    """With no seed the prompts are new, so a run gains nothing from the one before."""
    return uvloop.run(_run(target, workload, Random(seed)))


async def _run(target: Target, workload: Workload, random: Random) -> Report:
    prompts = workload.prompts(random)
    clients = asyncio.Semaphore(len(prompts) if workload.rate else workload.num_clients)

    async def request(prompt: str, max_tokens: int) -> Reply:
        async with clients:
            return await send(session, target, prompt, max_tokens)

    async with target.open_session() as session:
        started = due = time.perf_counter()
        tasks = []
        for prompt, lengths in zip(prompts, workload.requests, strict=True):
            if workload.rate:
                await asyncio.sleep(due - time.perf_counter())
                due += random.expovariate(workload.rate)
            tasks.append(asyncio.create_task(request(prompt, lengths.num_output_tokens)))
        replies = await asyncio.gather(*tasks)
        return summarize(workload.name, replies, time.perf_counter() - started)
