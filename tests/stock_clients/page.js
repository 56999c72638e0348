// The clients that need a browser. The tests call what this puts on `window`.
import { fetchEventSource } from "@microsoft/fetch-event-source";
import { resumableFetch } from "midstream-client";

function note(seen, name, data) {
  if (name === "error") seen.reported.push(["`error` event", JSON.parse(data).error.message]);
  else if (data !== "[DONE]") seen.text += JSON.parse(data).choices[0]?.delta.content ?? "";
}

const post = (url, options) =>
  fetchEventSource(url, { method: "POST", body: "{}", openWhenHidden: true, ...options });

const readers = {
  // It is never closed from here, so it ends only if the server stops its retries.
  "event-source": (url, _, seen) =>
    new Promise((resolve) => {
      const source = new EventSource(url);
      source.onmessage = source.onerror = ({ type, data }) => {
        if (data) note(seen, type, data);
        if (source.readyState === EventSource.CLOSED) resolve();
      };
    }),

  "fetch-event-source": (url, fetch, seen) =>
    post(url, { fetch, onmessage: ({ event, data }) => note(seen, event, data) }),
};

window.read = async ({ api, url, resumable }) => {
  const seen = { text: "", reported: [] };
  await readers[api](url, resumable ? resumableFetch() : undefined, seen);
  return seen;
};

/**
 * What fetch-event-source gets if its first response breaks after `length` bytes.
 *
 * The cut is made here, since a browser may discard the last bytes of a connection that breaks.
 */
window.readWithCut = async ({ url, length, resumable }) => {
  const seen = { data: [], statuses: [] };

  async function cutting(...request) {
    const response = await fetch(...request);
    if (seen.statuses.push(response.status) > 1) return response;
    const chunks = [new Uint8Array(await response.arrayBuffer()).slice(0, length)];
    const pull = (body) => (chunks.length ? body.enqueue(chunks.pop()) : body.error(TypeError()));
    return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }), response);
  }

  await post(url, {
    fetch: resumable ? resumableFetch({ fetch: cutting }) : cutting,
    onmessage: ({ data }) => seen.data.push(data),
    onerror: () => 0,
  });
  return seen;
};
