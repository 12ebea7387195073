// The box for trying a prompt.

import { stream } from "./api.js";
import { byId, count, duration, write } from "./text.js";

export function showModels(names) {
  byId("model").replaceChildren(...names.map((name) => new Option(name, name)));
  byId("model").hidden = names.length < 2;
}

byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!byId("send").hidden) byId("try").requestSubmit();
  }
};

byId("try").onsubmit = async (event) => {
  event.preventDefault();
  const stopper = new AbortController();
  byId("stop").onclick = () => stopper.abort();
  for (const id of ["reasoning", "reply", "outcome"]) write(byId(id), "");
  byId("outcome").classList.remove("failed");
  showBusy(true);
  try {
    write(byId("outcome"), await generate(stopper.signal));
  } catch (error) {
    write(byId("outcome"), stopper.signal.aborted ? "Stopped" : error.message);
    byId("outcome").classList.toggle("failed", !stopper.signal.aborted);
  }
  showBusy(false);
};

function showBusy(isBusy) {
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

/** Shows the reply as it comes, and returns a line about its speed. */
async function generate(signal) {
  const start = performance.now();
  const elapsed = () => duration((performance.now() - start) / 1000);
  let first, numTokens;
  for await (const { choices, usage } of stream(...request(), signal)) {
    first ??= elapsed();
    numTokens = usage?.completion_tokens;
    for (const { delta, text } of choices) {
      if (delta?.reasoning) byId("reasoning").append(delta.reasoning);
      byId("reply").append(text ?? delta.content ?? "");
    }
  }
  return `${count(numTokens)} tokens in ${elapsed()}, the first after ${first}`;
}

function request() {
  const prompt = byId("prompt").value;
  const body = {
    model: byId("model").value,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  return byId("mode").value === "chat"
    ? ["v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { ...body, prompt }];
}
