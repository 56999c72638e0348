// Asking the server, once or every second, by relative addresses so that any path prefix works.

import { setText } from "./dom.js";

export const PATIENCE_MS = 15_000;

let token = "";
let onRefusal;
let clockOffset = 0;

/** `status` is 0 if no answer came. */
class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Sends `value` from now on, and calls `refused` if the server does not take it. */
export function authorize(value, refused) {
  token = value;
  onRefusal = refused;
}

/** The server's time in seconds, since this machine's clock may differ. */
export function now() {
  return Date.now() / 1000 + clockOffset;
}

/** The address of a route, and the headers that go with it. */
export function route(name, query) {
  const search = new URLSearchParams(query);
  const headers = {};
  // A header cannot hold every character that `--token` can.
  if (/^[ -~]+$/.test(token)) headers.Authorization = `Bearer ${token}`;
  else search.set("token", token);
  return [`api/${name}?${search}`, headers];
}

export async function request(name, query, options) {
  const sent = token;
  const [url, headers] = route(name, query);
  const response = await fetch(url, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401 && sent === token) onRefusal();
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(response.status, message);
}

export async function call(name, query, method = "GET") {
  const response = await request(name, query, { method, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json().catch(unreachable);
  if (body.now) clockOffset = body.now - Date.now() / 1000;
  return body;
}

function unreachable() {
  throw new ApiError(0, "The server cannot be reached.");
}

/** Runs what the user has asked for, and tells them if that fails. */
export async function attempt(what, action) {
  clearFailure();
  try {
    await action();
  } catch (error) {
    if (error.status === 401) return;
    setText(document.getElementById("failure"), `Could not ${what}. ${error.message}`);
  }
}

export function clearFailure() {
  setText(document.getElementById("failure"), "");
}

/** Resolves after `ms`, or as soon as `signal` is aborted. */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", wake);
  });
}

/**
 * Runs `step` every second while the tab is visible, one run at a time, until `signal` is aborted.
 * Returns a function that brings the next run forward.
 */
export function poll(step, signal) {
  let pause;
  const hurry = () => pause.abort();
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    while (!signal.aborted) {
      pause = new AbortController();
      if (!document.hidden) await step();
      await sleep(1000, pause.signal);
    }
  })();
  return hurry;
}
