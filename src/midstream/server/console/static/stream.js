// The view of one stream: its connection and its polled status, joined to what draws them.

import { AnswerView } from "./answer.js";
import { attempt, call, now, poll, request, sleep } from "./api.js";
import { Connection, CUT_SECONDS } from "./connection.js";
import {
  element,
  instantiate,
  onPress,
  onPressOnce,
  setEnabled,
  setState,
  setText,
  useTabs,
} from "./dom.js";
import { EventsView } from "./events.js";
import { age, counts, duration, fileName, number, shorten } from "./format.js";
import { newProgress } from "./progress.js";
import { recall, remember } from "./session.js";
import { drawTimeline } from "./timeline.js";

// Laying a long answer out again and again would only slow the reading of its backlog.
const FAR_BEHIND = 2000;

export class StreamView {
  #slots = instantiate("stream");
  #status = null;
  #backlog = null;
  #isGone = false;
  #wasRunning = false;
  #isDue = false;
  #restUntil = 0;
  #signal;
  #connection;
  #answer;
  #events;
  #refresh;

  /**
   * Shows stream `id` in `container` until `signal` is aborted. `onReplaced` must abort it, since
   * the id has gone to another stream.
   */
  constructor(container, id, signal, onReplaced) {
    const slots = this.#slots;
    const schedule = () => this.#schedule();
    this.#signal = signal;
    container.replaceChildren(slots.root);
    slots.name.textContent = id;
    this.#answer = new AnswerView(slots);
    this.#events = new EventsView(slots, schedule);
    this.#refresh = poll(() => this.#loadStatus(id), signal);
    this.#connect(id, onReplaced);
    useTabs(slots.tabs, recall("tab"), (tab) => {
      remember("tab", tab);
      schedule();
    });
    addEventListener("resize", schedule, { signal });

    onPress(slots.cut, () => this.#connection.cut());
    onPressOnce(slots.download, () => attempt("download the stream", () => download(this.#status)));
    onPress(slots.cancel, () => slots.dialog.showModal());
    onPress(slots.keep, () => slots.dialog.close());
    onPress(slots.confirm, () => {
      slots.dialog.close();
      attempt("cancel the stream", () => call("cancel", { id }, "POST")).then(this.#refresh);
    });
  }

  focus() {
    this.#slots.name.focus();
  }

  /** A page that is reloaded in the middle of a stream keeps what it has, and asks for the rest. */
  #connect(id, onReplaced) {
    const kept = recall("progress");
    remember("progress", null);
    let state;
    const onChange = () => {
      if (this.#signal.aborted) return;
      if (this.#connection.state === "replaced") return onReplaced();
      if (state !== (state = this.#connection.state)) this.#refresh();
      this.#schedule();
    };
    this.#connection = new Connection(
      kept?.id === id ? kept : newProgress(id),
      onChange,
      this.#signal,
    );
    const keep = () => {
      const { progress } = this.#connection;
      if (!progress.ending) remember("progress", progress);
    };
    addEventListener("pagehide", keep, { signal: this.#signal });
  }

  async #loadStatus(id) {
    try {
      const { stream } = await call("status", { id });
      if (!this.#connection.recognises(stream)) return;
      this.#isGone = false;
      this.#status = stream;
      this.#backlog ??= this.#status.events;
      this.#wasRunning ||= !this.#status.ended_at;
    } catch (error) {
      this.#isGone ||= error.status === 404; // the page's banner tells of any other failure
    }
    this.#schedule();
  }

  /** Renders once for all changes until then, and rests longer after a render that was costly. */
  async #schedule() {
    if (this.#isDue) return;
    this.#isDue = true;
    await sleep(this.#restUntil - performance.now());
    await new Promise(requestAnimationFrame);
    this.#isDue = false;
    if (this.#signal.aborted) return;
    const began = performance.now();
    this.#render();
    this.#restUntil = began + Math.min(1000, 5 * (performance.now() - began));
  }

  #render() {
    const slots = this.#slots;
    const status = this.#status;
    const { progress, state } = this.#connection;
    // The connection may bring the ending before a poll does.
    if (status && progress.ending) status.ended_at ??= now();
    const isDown = state === "cut" || state === "lost";
    this.#renderHeading(this.#isGone ? null : status, progress);
    slots.timeline.hidden = slots.content.hidden = !status;
    if (!status) return;
    drawTimeline(slots, status, progress, isDown);
    const isReading = (state === "live" || state === "polling") && this.#backlog - progress.next > FAR_BEHIND;
    const reading = `Reading ${number(this.#backlog)} events…`;
    setText(slots.link, isReading ? reading : describeConnection(this.#connection));
    slots.link.classList.toggle("down", isDown);
    const { words = "", reason = "" } = progress.ending ?? {};
    setText(slots.words, words);
    setText(slots.cause, words.includes(reason) ? "" : `Cause: ${reason}`);
    slots.problem.hidden = !words;
    if (isReading) return;
    if (!slots.answer.hidden) this.#answer.render(progress, this.#wasRunning);
    else if (!this.#isGone) this.#events.render(status, progress);
  }

  #renderHeading(status, progress) {
    const slots = this.#slots;
    const state = status ? (progress.ending ?? status).state : "";
    setState(slots.state, state);
    const absence = this.#isGone ? "This stream is unknown, expired or deleted." : "Loading…";
    setText(slots.summary, status ? summarize(status, progress) : absence);
    setText(slots.title, status?.title ?? "");
    const isUnfinished = state === "running" || state === "queued";
    if (isUnfinished) setText(slots.subject, [shorten(status.stream_id), status.title].join("\n"));
    else slots.dialog.close();
    const focused = document.activeElement;
    slots.cut.hidden = slots.cancel.hidden = !isUnfinished;
    slots.download.hidden = !status?.events || isUnfinished;
    setEnabled(slots.cut, this.#connection.state === "live");
    if (focused?.hidden) this.focus();
  }
}

async function download(status) {
  const response = await request("recording", { id: status.stream_id });
  const link = element("a");
  link.download = fileName(status);
  link.href = URL.createObjectURL(new Blob([await response.blob()]));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function summarize(status, progress) {
  const events = Math.max(status.events, progress.next);
  const time = status.ended_at
    ? `took ${duration(status.ended_at - status.created_at)}`
    : `began ${age(now() - status.created_at)}`;
  return `${counts({ ...status, events })} · ${time}`;
}

function describeConnection({ state, progress, resumedAfter }) {
  const place = progress.next ? ` after event ${number(progress.next - 1)}` : "";
  if (state === "cut") return `Cut${place}. Resuming in ${CUT_SECONDS}\u00a0s`;
  if (state === "lost") return `Connection lost${place}. Trying again…`;
  if (state === "connecting") return "Connecting…";
  if (state === "polling") return "Updated each second, to leave connections to other tabs";
  if (state !== "gone" && resumedAfter) return `Resumed by Last-Event-ID ${shorten(resumedAfter)}`;
  return state === "live" ? "Live" : "";
}
