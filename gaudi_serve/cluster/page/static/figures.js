// Shows one answer of /status.

import { Chart } from "./chart.js";
import { byId, count, duration, percent, write } from "./text.js";

const NUM_SMOOTHED = 4; // rates and means span this many polls

const throughput = new Chart("throughput", (value) => (value === null ? "–" : `${count(value)}/s`));
const firstToken = new Chart("first-token", duration);
const interToken = new Chart("inter-token", duration);
const load = new Chart("load", count);
let recent = [];

export function showStatus(status) {
  showCharts({ ...status, time: performance.now() / 1000 });
  showTotals(status);
  showWorkers(status.workers);
  const isReady = status.workers.some((worker) => worker.state === "ready");
  showState(byId("state"), isReady ? "ready" : "no ready worker");
}

export function showState(badge, state) {
  write(badge, state);
  badge.dataset.state = state;
}

function showCharts(now) {
  // A new scheduler counts from zero.
  const isComparable = (earlier) =>
    earlier.scheduler.pid === now.scheduler.pid && earlier.tokens.generated <= now.tokens.generated;
  recent = [...recent.filter(isComparable).slice(-NUM_SMOOTHED), now];
  const [before] = recent;
  const rate = (kind) => ratio(now.tokens[kind] - before.tokens[kind], now.time - before.time);

  throughput.add(now.time, rate("generated"), `and ${count(rate("prompt"))} prompt tokens/s read`);
  load.add(now.time, now.queue.running, `and ${count(now.queue.waiting)} waiting`);
  for (const [chart, name] of [[firstToken, "first_token_s"], [interToken, "inter_token_s"]]) {
    const [earlier, later] = [before.latency[name], now.latency[name]];
    const mean = ratio(later.sum - earlier.sum, later.count - earlier.count);
    chart.add(now.time, mean, `median ${duration(later.p50)} · p95 ${duration(later.p95)}`);
  }
}

const ratio = (part, whole) => (whole > 0 ? part / whole : null);

function showTotals({ queue, requests, tokens, padding, compiles_after_warmup }) {
  showList("queue", {
    "Waiting requests": count(queue.waiting),
    "Waiting tokens": count(queue.waiting_tokens),
    "Longest wait": duration(queue.wait_s),
    "Rejected so far": count(requests.rejected),
  });
  showList("requests", {
    "Finished": count(requests.stop + requests.length),
    "Failed": count(requests.error),
    "Preempted": count(requests.preemptions),
    "Failed over": count(requests.failovers),
  });
  showList("tokens", {
    "Generated": count(tokens.generated),
    "In prompts": count(tokens.prompt),
    "Found in the cache": count(tokens.cached),
  });
  showList("padding", {
    "Token rows": percent(padding.token),
    "Decode blocks": percent(padding.block),
    "Prefill attention": percent(padding.attention),
    "Compiles after warm-up": count(compiles_after_warmup),
  });
}

function showList(id, figures) {
  const texts = Object.entries(figures).flat();
  const make = (index) => document.createElement(index % 2 ? "dd" : "dt");
  resize(byId(id), texts.length, make).forEach((cell, index) => write(cell, texts[index]));
}

function showWorkers(workers) {
  byId("no-workers").hidden = workers.length > 0;
  const make = () => byId("worker").content.firstElementChild.cloneNode(true);
  resize(byId("workers"), workers.length, make).forEach((row, index) => {
    const worker = workers[index];
    const [fraction, detail] = worker.state === "starting" ? startOf(worker) : cacheOf(worker);
    const part = (selector) => row.querySelector(selector);
    write(part("code"), worker.id);
    write(part(".place"), `${worker.node} · pid ${worker.pid}`);
    showState(part(".state"), worker.state);
    write(part(".running"), count(worker.running));
    write(part(".detail"), detail);
    part("progress").value = fraction;
  });
}

function startOf({ progress }) {
  if (!progress) return [0, "opening the device"];
  const fraction = ratio(progress.done, progress.total) ?? 0;
  const left = progress.seconds_left ? `, ${duration(progress.seconds_left)} left` : "";
  return [fraction, `${progress.stage} ${percent(fraction)}${left}`];
}

function cacheOf({ kv_cache_usage, kv_cache_tokens }) {
  return [kv_cache_usage, `${percent(kv_cache_usage)} of ${count(kv_cache_tokens)} tokens`];
}

/** Gives a parent this many children, keeping those that it has. */
function resize(parent, length, make) {
  while (parent.children.length > length) parent.lastElementChild.remove();
  while (parent.children.length < length) parent.append(make(parent.children.length));
  return [...parent.children];
}
