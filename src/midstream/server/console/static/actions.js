// What the user can do to a stream, and how a failure of that is told.

import { call, request } from "./api.js";
import { element, setText } from "./dom.js";

const failure = document.getElementById("failure");

/** Resolves to the new stream's id, if it started. */
export function startSample() {
  return attempt("start the sample", async () => (await call("sample", {}, "POST")).stream_id);
}

export function cancel(id) {
  return attempt("cancel the stream", () => call("cancel", { id }, "POST"));
}

export function download(id) {
  return attempt("download the stream", async () => {
    const response = await request("recording", { id });
    const link = element("a");
    link.download = "stream.sse";
    link.href = URL.createObjectURL(new Blob([await response.blob()]));
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  });
}

export function clearFailure() {
  setText(failure, "");
}

async function attempt(what, action) {
  clearFailure();
  try {
    return await action();
  } catch (error) {
    if (error.status !== 401) setText(failure, `Could not ${what}. ${error.message}`);
  }
}
