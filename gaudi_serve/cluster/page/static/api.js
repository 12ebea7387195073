// Calls the server that the page came from, with the user's key.

// Applications under other route prefixes share this storage, and may have other keys.
const KEY_NAME = `gaudi-serve key ${location.pathname}`;
const TIMEOUT_MS = 10_000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY_NAME),
  set: (value) => sessionStorage.setItem(KEY_NAME, value),
};

export async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json();
}

/** Yields each chunk of a streamed answer. */
export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk;
  }
  throw new Error("the answer was cut short");
}

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a gateway's error is not JSON
  throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
