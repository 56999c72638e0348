// The page's course: get a token, keep the list current, and show the stream in the address.

import { attempt, authorize, call, clearFailure, poll } from "./api.js";
import { onPressOnce, setText } from "./dom.js";
import { addressOf, StreamList } from "./list.js";
import { askForToken, findToken } from "./session.js";
import { StreamView } from "./stream.js";

const main = document.getElementById("console");
const detail = document.getElementById("detail");
const outage = document.getElementById("outage");
const sampleButton = document.getElementById("sample");
const list = new StreamList(() => refreshList());

let refreshList;
let shown = null;

function navigate() {
  const id = new URLSearchParams(location.hash.slice(1)).get("stream") || null;
  if (id === (shown?.id ?? null)) return;
  const left = closeStream();
  list.select(id);
  clearFailure();
  if (id !== null) openStream(id);
  // On a narrow screen the list and the stream take turns, and the focus must follow.
  if (document.activeElement.checkVisibility() && document.activeElement !== document.body) return;
  if (shown) shown.view.focus();
  else list.focus(left);
}

function openStream(id) {
  const stop = new AbortController();
  const reopen = () => openStream(closeStream());
  shown = { id, stop, view: new StreamView(detail, id, stop.signal, reopen) };
}

function closeStream() {
  const id = shown?.id;
  shown?.stop.abort();
  shown = null;
  detail.replaceChildren();
  return id;
}

async function playSample() {
  const { stream_id: id } = await call("sample", {}, "POST");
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
      await list.load();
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
for (const button of [sampleButton, document.querySelector("#welcome button")]) {
  onPressOnce(button, () => attempt("start the sample", playSample));
}

let token = findToken() || (await askForToken(false));
for (;;) {
  await run(token);
  token = await askForToken(true);
}
