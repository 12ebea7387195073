// Polls the server, and asks for a key when the server wants one.

import { get, key, Refusal } from "./api.js";
import { showState, showStatus } from "./figures.js";
import { showModels } from "./prompt.js";
import { byId, write } from "./text.js";

const POLL_MS = 1000;
const main = document.querySelector("main");
let knowsModels = false;

async function poll() {
  try {
    await refresh();
    showProblem("");
  } catch (error) {
    knowsModels = false; // the server may come back with another
    if (error.status === 401) return askForKey();
    showState(byId("state"), "unreachable");
    const cause = error instanceof Refusal ? error.message : "the server does not answer";
    showProblem(`No current figures: ${cause}.`);
  }
  setTimeout(poll, POLL_MS);
}

async function refresh() {
  if (!knowsModels) {
    const names = (await get("v1/models")).data.map((model) => model.id);
    write(byId("model-name"), names[0]);
    document.title = `${names[0]} · gaudi-serve`;
    showModels(names);
    knowsModels = true;
  }
  showStatus(await get("status"));
  main.hidden = false;
}

function showProblem(text) {
  write(byId("problem"), text);
  main.classList.toggle("stale", Boolean(text));
}

function askForKey() {
  main.hidden = true;
  showState(byId("state"), "locked");
  showProblem(key.get() ? "The server does not accept that key." : "");
  byId("sign-in").hidden = false;
  byId("key").focus();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("sign-in").reset();
  byId("sign-in").hidden = true;
  poll();
};

poll();
