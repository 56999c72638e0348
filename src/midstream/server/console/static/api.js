// Requests to the server, by relative addresses so that any path prefix works.

const PATIENCE_MS = 15_000;

let token = "";
let onRefusal;
let clockOffset = 0;

/** `status` is 0 if no answer came. */
export class ApiError extends Error {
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

export async function request(name, query, options) {
  const search = new URLSearchParams(query);
  const headers = new Headers(options?.headers);
  const sent = token;
  // A header cannot hold every character that `--token` can.
  if (/^[ -~]+$/.test(token)) headers.set("Authorization", `Bearer ${token}`);
  else search.set("token", token);
  const response = await fetch(`api/${name}?${search}`, { ...options, headers }).catch(unreachable);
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
