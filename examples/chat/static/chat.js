// The server holds all state, so the page has one way to recover from anything: `show` loads the
// conversation, and follows its answer if one is running.

import { resumableFetch } from "/midstream/client.js";

const RECONNECTING = "Reconnecting…";
const NOTES = { cancelled: "Stopped", failed: "This answer is incomplete." };

const resumable = resumableFetch({
  cancelOnClose: false, // Leaving a conversation must not stop its answer. Only Stop does.
  onReconnect: () => notify(RECONNECTING),
});

const $ = (id) => document.getElementById(id);
const notify = (text) => ($("notice").textContent = text);
const chatUrl = () => `/chats/${encodeURIComponent(location.hash.slice(1))}`;
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

// Aborted when the page stops showing what it shows now.
let view = new AbortController();
// The URL of the running answer, or a promise of it.
let answerUrl;

function newView() {
  view.abort();
  view = new AbortController();
  return view.signal;
}

async function show(notice = "") {
  const signal = newView();
  $("send").disabled = true; // Until `draw`, since a question would abort the load.
  // A browser has six connections to a host, so hidden tabs give theirs up.
  if (document.hidden) return;
  if (!/^#[\w-]{1,64}$/.test(location.hash)) history.replaceState(null, "", `#${newId()}`);
  try {
    const [account, turns] = await Promise.all([load("/chats", signal), load(chatUrl(), signal)]);
    draw(account, turns);
    notify(notice);
    const running = turns.find((turn) => turn.state === "running");
    if (running) {
      answerUrl = `${chatUrl()}/stream?midstream=${running.stream_id}`;
      await follow(await checked(resumable(answerUrl, { signal })), signal);
    }
  } catch (error) {
    recover(error, signal);
  }
}

async function ask(question) {
  const signal = newView();
  const url = new URL(`${chatUrl()}/stream`, location);
  addTurn({ question, answer: "", state: "running" });
  notify("");
  $("scroller").scrollTo(0, 0);
  // Without the signal, so that a question on its way arrives even if the user moves on.
  const asking = checked(resumable(url, post({ question })));
  answerUrl = asking.then(
    ({ headers }) => new URL(headers.get("Midstream-Location"), url),
    () => undefined,
  );

  let response;
  try {
    response = await asking;
  } catch (error) {
    $("question").value ||= question;
    return show(error.message);
  }
  if (signal.aborted) return response.body.cancel().then(() => show());
  load("/chats", signal).then(drawMenu, () => {});
  await follow(response, signal).catch((error) => recover(error, signal));
}

/** Writes a stream's answer into the last turn. Cuts never show here. */
async function follow(response, signal) {
  const turn = $("turns").lastElementChild;
  const answer = turn.querySelector(".answer");
  let state = "completed";
  for await (const { delta, error } of events(response, signal)) {
    if ($("notice").textContent === RECONNECTING) notify("");
    if (error) state = error.type === "stream_cancelled" ? "cancelled" : "failed";
    else answer.append(delta);
  }
  notify("");
  setState(turn, state);
  $("spoken").textContent = `${answer.textContent} ${NOTES[state] ?? ""}`;
}

/** The JSON of each event, all of which have one `data:` line. */
async function* events(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream(), { signal }).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

function recover(error, signal) {
  if (signal.aborted) return;
  if (error.statusCode === 401) return showDoor();
  notify(RECONNECTING);
  setTimeout(() => signal.aborted || show(), 2000);
}

const load = async (url, signal) =>
  (await checked(fetch(url, { signal, cache: "no-store" }))).json();

const post = (body) => ({
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify(body),
});

/** The response, or an error in the server's own words. */
async function checked(fetching) {
  const response = await fetching;
  if (response.ok) return response;
  const { error, detail } = await response.json().catch(() => ({}));
  const message = error?.message ?? detail ?? "Something went wrong.";
  throw Object.assign(Error(message), { statusCode: response.status });
}

// Drawing. Text is only ever set as text, so no question or answer can become markup.

function draw(account, turns) {
  $("door").hidden = true;
  $("room").hidden = false;
  drawMenu(account);
  $("turns").replaceChildren();
  $("send").disabled = false;
  setBusy(false);
  turns.forEach(addTurn);
}

function drawMenu({ name, chats }) {
  $("user").textContent = name;
  const items = chats.map(({ id, title }) => {
    const item = document.createElement("li");
    const link = item.appendChild(document.createElement("a"));
    link.href = `#${id}`;
    link.textContent = title;
    if (link.hash === location.hash) link.ariaCurrent = "page";
    return item;
  });
  $("chats").replaceChildren(...items);
}

function addTurn({ question, answer, state }) {
  const turn = $("turn").content.firstElementChild.cloneNode(true);
  turn.querySelector(".question").textContent = question;
  turn.querySelector(".answer").textContent = answer;
  $("turns").append(turn);
  setState(turn, state);
}

function setState(turn, state) {
  turn.dataset.state = state;
  turn.querySelector(".note").textContent = NOTES[state] ?? "";
  setBusy(state === "running");
}

function setBusy(busy) {
  if (!busy && document.activeElement === $("stop")) $("question").focus();
  $("send").hidden = busy;
  $("stop").hidden = !busy;
}

function showDoor() {
  newView();
  draw({ name: "", chats: [] }, []);
  $("question").value = $("spoken").textContent = "";
  $("room").hidden = true;
  $("door").hidden = false;
}

// A browser's windows share one session. When it changes they all start afresh, so that no turn,
// draft or unsent question passes from one user to the next.

const sessionChanges = new BroadcastChannel("session");
sessionChanges.onmessage = startAfresh;

function startAfresh() {
  showDoor();
  document.body.hidden = true;
  location.reload();
}

function sessionChanged() {
  sessionChanges.postMessage(null);
  startAfresh();
}

// Controls.

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("question").value.trim();
  if (!question || $("send").hidden || $("send").disabled) return;
  $("question").value = "";
  $("question").focus();
  ask(question);
};

$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

$("stop").onclick = async (event) => {
  if (event.detail > 1) return; // A double click on Send, whose place this button has taken.
  const url = await answerUrl;
  if (url) checked(fetch(url, { method: "DELETE" })).catch(() => notify("Could not stop it."));
};

$("login").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await checked(fetch(event.submitter.value, post(Object.fromEntries(new FormData($("login"))))));
    $("login").reset();
    sessionChanged();
  } catch (error) {
    $("refusal").textContent = error.message;
  }
};

$("sign-out").onclick = () =>
  fetch("/session", { method: "DELETE" }).then(sessionChanged, () => notify("Could not sign out."));

$("new-chat").onclick = () => {
  location.hash = newId();
  $("question").focus();
};

window.onhashchange = () => {
  $("menu").togglePopover(false);
  $("turns").replaceChildren();
  setBusy(false);
  show();
};
document.onvisibilitychange = () => show();
show();
