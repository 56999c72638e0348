// The page's course: get a token, keep the list current, and show the stream that the address names.

import { clearFailure, startSample } from "./actions.js";
import { authorize, call } from "./api.js";
import { onPress, setText } from "./dom.js";
import { askForToken, findToken } from "./gate.js";
import { addressOf, focusRow, select, showStreams } from "./list.js";
import { poll } from "./polling.js";
import { StreamView } from "./stream.js";

const main = document.getElementById("console");
const detail = document.getElementById("detail");
const outage = document.getElementById("outage");
const sampleButton = document.getElementById("sample");

let refreshList;
let shown = null;

function navigate() {
  const id = new URLSearchParams(location.hash.slice(1)).get("stream") || null;
  if (id === (shown?.id ?? null)) return;
  const left = closeStream();
  select(id);
  clearFailure();
  if (id !== null) {
    const stop = new AbortController();
    shown = { id, stop, view: new StreamView(detail, id, stop.signal) };
  }
  // On a narrow screen the list and the stream take turns, and the focus must follow.
  if (document.activeElement.checkVisibility() && document.activeElement !== document.body) return;
  if (shown) shown.view.focus();
  else focusRow(left);
}

function closeStream() {
  const id = shown?.id;
  shown?.stop.abort();
  shown = null;
  detail.replaceChildren();
  return id;
}

async function playSample() {
  const id = await startSample();
  if (!id) return;
  location.hash = addressOf(id);
  navigate();
  shown.view.focus();
  refreshList();
}

function reveal(isOpen) {
  main.hidden = sampleButton.hidden = !isOpen;
}

/** Runs the console until the server refuses `token`. */
async function run(token) {
  const session = new AbortController();
  const { signal } = session;
  const loadList = async () => {
    try {
      const { streams, more } = await call("streams");
      showStreams(streams, more);
      setText(outage, "");
    } catch (error) {
      setText(outage, error.status === 401 ? "" : `${error.message} Trying again…`);
    }
    if (signal.aborted || !main.hidden) return;
    reveal(true);
    navigate();
    addEventListener("hashchange", navigate, { signal });
  };
  await new Promise((refused) => {
    authorize(token, refused);
    refreshList = poll(loadList, signal);
  });
  session.abort();
  closeStream();
  reveal(false);
}

document.getElementById("unstarted").remove();
onPress(sampleButton, playSample);
onPress(document.querySelector("#welcome button"), playSample);

let token = findToken() || (await askForToken(false));
for (;;) {
  await run(token);
  token = await askForToken(true);
}
