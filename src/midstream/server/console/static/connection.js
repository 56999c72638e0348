// Following one stream's updates, and resuming by Last-Event-ID when the connection is lost.

import { request } from "./api.js";
import { sleep } from "./polling.js";
import { applyUpdate, newProgress } from "./progress.js";

/** Long enough to see that the answer stands still while the server goes on. */
export const CUT_SECONDS = 2;
const RETRY_MS = 1000;
const FIRST_BYTE_MS = 15_000;

/**
 * `state` is connecting, live, cut, lost, ended or gone. `resumedAfter` is the Last-Event-ID that
 * the server last accepted.
 */
export class Connection {
  state = "connecting";
  resumedAfter = null;
  #attempt;
  #onChange;

  constructor(progress, onChange, signal) {
    this.progress = progress;
    this.#onChange = onChange;
    signal.addEventListener("abort", () => this.#attempt.abort());
    this.#run(signal);
  }

  cut() {
    this.#enter("cut");
    this.#attempt.abort();
  }

  // Not `EventSource`: it can send neither the token in a header nor an id from before a reload.
  async #run(signal) {
    while (!signal.aborted) {
      this.#attempt = new AbortController();
      try {
        await this.#follow(this.#attempt);
      } catch (error) {
        if (error.status === 404) return this.#enter("gone");
        // The server no longer has the next event, so begin again with what it has.
        if (error.status === 400 || error.status === 410)
          this.progress = newProgress(this.progress.id);
      }
      if (this.progress.ending) return this.#enter("ended");
      if (this.state !== "cut") this.#enter("lost");
      await sleep(this.state === "cut" ? CUT_SECONDS * 1000 : RETRY_MS, signal);
      if (this.state === "cut") this.#enter("connecting");
    }
  }

  async #follow(attempt) {
    const { id, lastEventId } = this.progress;
    // A header holds bytes, and a stream's id any text.
    const bytes = new TextEncoder().encode(lastEventId ?? "");
    const headers = lastEventId ? { "Last-Event-ID": String.fromCharCode(...bytes) } : {};
    let watchdog;
    const expectBytes = (ms) => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => attempt.abort(), Math.min(ms, 2 ** 31 - 1));
    };
    try {
      expectBytes(FIRST_BYTE_MS);
      const response = await request("updates", { id }, { headers, signal: attempt.signal });
      const patience = FIRST_BYTE_MS + 2000 * response.headers.get("Midstream-Heartbeat");
      this.resumedAfter = lastEventId;
      this.#enter("live");
      expectBytes(patience);
      for await (const frames of framesOf(response)) {
        expectBytes(patience);
        // After an error event, the next request's status says what is wrong.
        for (const frame of frames.filter((frame) => !frame.event)) {
          applyUpdate(this.progress, JSON.parse(frame.data), frame.id);
        }
        this.#onChange();
      }
    } finally {
      clearTimeout(watchdog);
    }
  }

  #enter(state) {
    this.state = state;
    this.#onChange();
  }
}

/** For each chunk, the frames that it completes. The server writes each field once, with LF. */
async function* framesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const frames = (rest + chunk.value).split("\n\n");
    rest = frames.pop();
    yield frames.map((frame) =>
      Object.fromEntries(frame.split("\n").map((line) => line.split(/: (.*)/s, 2))),
    );
  }
}
