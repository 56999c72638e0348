// Following one stream's updates. `resumableFetch` resumes them when the connection is lost.
//
// A browser opens six connections to a server, for all its tabs together. So only three tabs stay
// connected, and any other asks each second for what is new. A hidden tab does neither.

import { resumableFetch } from "../client.js";
import { PATIENCE_MS, route, sleep } from "./api.js";
import { applyUpdate, newProgress } from "./progress.js";

/** Long enough to see that the answer stands still while the server goes on. */
export const CUT_SECONDS = 2;
const PAUSE_MS = 1000;
const SEATS = 3;

/**
 * `state` is connecting, live, polling, cut, lost, ended, gone, or replaced once the id names
 * another stream. `resumedAfter` is the Last-Event-ID that the server last accepted for a live
 * connection.
 */
export class Connection {
  state = "connecting";
  resumedAfter = null;
  #onChange;
  /** Breaks the current request as a network would. */
  #wire;
  #cutUntil = 0;

  constructor(progress, onChange, signal) {
    this.progress = progress;
    this.#onChange = onChange;
    this.#run(signal);
  }

  cut() {
    this.#enter("cut");
    this.#cutUntil = performance.now() + CUT_SECONDS * 1000;
    this.#wire.abort();
  }

  /** Whether what the server sent is about the stream that is followed, and no later namesake. */
  recognises({ created_at: createdAt }) {
    if ((this.progress.createdAt ??= createdAt) === createdAt) return true;
    this.#enter("replaced");
    return false;
  }

  async #run(signal) {
    while (!signal.aborted) {
      const began = performance.now();
      const turn = new AbortController();
      const until = AbortSignal.any([signal, turn.signal]);
      document.addEventListener("visibilitychange", () => turn.abort(), { signal: until });
      try {
        if (!document.hidden) await withSeat(turn, (isLive) => this.#follow(isLive, until));
      } catch (error) {
        if (error.statusCode === 404) return this.#enter("gone");
        // The server no longer has the next event, so begin again with what it has.
        if (error.statusCode === 400 || error.statusCode === 410) {
          this.progress = { ...newProgress(this.progress.id), createdAt: this.progress.createdAt };
        }
        if (!until.aborted && !this.progress.ending) this.#enter("lost");
      }
      // The server reads a stream again for each request, so a long one is asked for less often.
      const rest = this.state === "polling" ? 4 * (performance.now() - began) : 0;
      if (!this.progress.ending) await sleep(PAUSE_MS + rest, until);
      turn.abort();
      if (this.progress.ending) return this.#enter("ended");
    }
  }

  async #follow(isLive, signal) {
    const resuming = resumableFetch({
      fetch: (url, init) => this.#open(url, init, isLive),
      resumeFor: Infinity,
      onReconnect: () => this.state === "cut" || this.#enter("lost"),
    });
    const [url, headers] = route("updates", { id: this.progress.id, ...(!isLive && { once: "" }) });
    const response = await resuming(url, { headers, signal });
    if (!response.ok) throw Object.assign(Error("refused"), { statusCode: response.status });
    const reader = response.body.getReader();
    for (let chunk; (chunk = (await reader.read()).value);) {
      // Chunks hold whole frames. After an error, the next request's status says what is wrong.
      for (const { event, data, id } of framesIn(chunk)) {
        if (!data || event) continue;
        const update = JSON.parse(data);
        if (!this.recognises(update)) return;
        applyUpdate(this.progress, update, id);
      }
      this.#onChange();
    }
  }

  /** The `fetch` under `resumableFetch`, which `cut` can break. */
  async #open(url, init, isLive) {
    await sleep(this.#cutUntil - performance.now(), init.signal);
    init.signal.throwIfAborted();
    if (this.state === "cut") this.#enter("connecting");
    const { lastEventId } = this.progress;
    const headers = new Headers(init.headers);
    // A first request goes on from before a reload. A header holds bytes, and an id any text.
    if (lastEventId && !headers.has("Last-Event-ID")) {
      headers.set("Last-Event-ID", String.fromCharCode(...new TextEncoder().encode(lastEventId)));
    }
    const wire = (this.#wire = new AbortController());
    const timer = setTimeout(() => wire.abort(), PATIENCE_MS);
    const signal = AbortSignal.any([init.signal, wire.signal]);
    const response = await fetch(url, { ...init, headers, signal }).finally(() => {
      clearTimeout(timer);
    });
    if (response.ok) {
      this.resumedAfter = isLive ? lastEventId : null;
      this.#enter(isLive ? "live" : "polling");
    }
    return response;
  }

  #enter(state) {
    this.state = state;
    this.#onChange();
  }
}

/** Runs `follow`, and tells it whether this tab may hold a connection for its `turn`. */
async function withSeat(turn, follow) {
  // Plain HTTP has no locks except on loopback. There, the one tab with the focus stays connected.
  if (!navigator.locks) {
    addEventListener("blur", () => turn.abort(), { signal: turn.signal });
    return follow(document.hasFocus());
  }
  const sit = (lock) => lock && follow(true).then(() => true);
  for (let seat = 0; seat < SEATS; seat++) {
    if (await navigator.locks.request(`midstream:${seat}`, { ifAvailable: true }, sit)) return;
  }
  return follow(false);
}

/** The server writes each field once, with LF. */
function framesIn(chunk) {
  const frames = new TextDecoder().decode(chunk).split("\n\n");
  return frames.map((frame) =>
    Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2))),
  );
}
