// Plays cases of the shared table through the client. tests/support/scripts.py explains them.
import { readFile } from "node:fs/promises";

import { resumableFetch } from "midstream-client";

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());

/** A `fetch` whose bodies break only once all their bytes are read. */
async function softlyCutFetch(input, init) {
  const headers = new Headers(init.headers);
  headers.set("X-Soft-Cut", "1");
  const response = await fetch(input, { ...init, headers });
  if (!response.headers.has("X-Cut")) return response;
  const reader = response.body.getReader();
  const source = {
    async pull(body) {
      const { done, value } = await reader.read();
      if (done) throw new TypeError("network error");
      body.enqueue(value);
    },
  };
  return new Response(new ReadableStream(source, { highWaterMark: 0 }), response);
}

async function play({ request, options, stop, heldUrl }, asRequest) {
  const named = Object.entries(options).map(([name, value]) => [camelCase(name), value]);
  const fetch = resumableFetch({ ...Object.fromEntries(named), fetch: softlyCutFetch });
  const caller = new AbortController();
  const { url, ...init } = { ...request, signal: caller.signal };
  if (stop === "before headers") globalThis.fetch(heldUrl).then(() => caller.abort());

  const result = { body: "" };
  try {
    const response = await (asRequest ? fetch(new Request(url, init)) : fetch(url, init));
    result.status = response.status;
    const decoder = new TextDecoder();
    for await (const chunk of response.body ?? []) {
      result.body += decoder.decode(chunk, { stream: true });
      if (result.body.split("\n\n").length > (stop ?? Infinity)) {
        if (!asRequest) break;
        caller.abort();
      }
    }
  } catch (error) {
    if (error === caller.signal.reason) return result;
    result.error = error.name === "TypeError" ? "network" : error.name;
    result.message = error.message;
    result.status_code = error.statusCode;
    result.last_event_id = error.lastEventId;
  }
  return result;
}

const plays = JSON.parse(await readFile(process.argv[2], "utf-8"));
const results = [];
// A few at a time, so that none misses its short timeouts on a busy machine.
const queue = plays.entries();
const work = async () => {
  for (const [index, each] of queue) results[index] = await play(each, each.asRequest);
};
await Promise.all([work(), work(), work()]);
console.log(JSON.stringify(results));
