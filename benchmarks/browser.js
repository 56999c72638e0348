// Times the browser client and eventsource-parser on the same response body, by CPU time.
// Arguments: the number of events, and of rounds. Prints a JSON row for each case.
import { createParser } from "eventsource-parser";
import { EventSourceParserStream } from "eventsource-parser/stream";
import { resumableFetch } from "midstream-client";

const [count, rounds] = process.argv.slice(2).map(Number);
const STREAM = `ms_${"5f".repeat(16)}`;
const TYPE = { "content-type": "text/event-stream" };
const MARKED = { ...TYPE, "midstream-heartbeat": "15" };

function chat(content, finish_reason = null) {
  const head = { id: "chatcmpl-1", object: "chat.completion.chunk", created: 1, model: "model" };
  return JSON.stringify({ ...head, choices: [{ index: 0, delta: { content }, finish_reason }] });
}

function framesOf(word, withIds) {
  return Array.from({ length: count }, (_, seq) => {
    const id = withIds ? `id: ${STREAM}:${seq}\n` : "";
    return `data: ${chat(word, seq === count - 1 ? "stop" : null)}\n${id}\n`;
  });
}

/** One frame a chunk, as in a live stream, or chunks of `size` bytes, as in a catch-up. */
function chunksOf(frames, size) {
  if (!size) return frames.map((frame) => new TextEncoder().encode(frame));
  const bytes = new TextEncoder().encode(frames.join(""));
  const length = Math.ceil(bytes.length / size);
  return Array.from({ length }, (_, index) => bytes.subarray(index * size, (index + 1) * size));
}

function respond(chunks, headers) {
  const rest = chunks.values();
  const pull = (body) => {
    const { done, value } = rest.next();
    if (done) body.close();
    else body.enqueue(value);
  };
  return new Response(new ReadableStream({ pull }), { headers });
}

async function drain(stream, take) {
  const reader = stream.getReader();
  for (let read; !(read = await reader.read()).done;) take(read.value);
}

// Each says whether it got everything.
const CONTENDERS = {
  async midstream(response, size) {
    const fetch = resumableFetch({ fetch: async () => response });
    await drain((await fetch("http://127.0.0.1/")).body, (chunk) => (size -= chunk.length));
    return size === 0;
  },
  async stream(response) {
    let events = 0;
    const text = response.body.pipeThrough(new TextDecoderStream());
    await drain(text.pipeThrough(new EventSourceParserStream()), () => events++);
    return events === count;
  },
  async callback(response) {
    let events = 0;
    const parser = createParser({ onEvent: () => events++ });
    const decoder = new TextDecoder();
    await drain(response.body, (chunk) => parser.feed(decoder.decode(chunk, { stream: true })));
    return events === count;
  },
};

async function race(chunks, headers) {
  const size = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
  const rates = {};
  for (let round = 0; round <= rounds; round++) {
    for (const [name, contender] of Object.entries(CONTENDERS)) {
      const before = process.cpuUsage();
      const whole = await contender(respond(chunks, headers), size).catch((error) => error);
      if (whole !== true) return { failure: `${name} failed: ${whole || "it lost events"}` };
      const { user, system } = process.cpuUsage(before);
      rates[name] = Math.max(rates[name] ?? 0, (1e6 * count) / (user + system));
    }
  }
  return rates;
}

const rows = [];
for (const [work, word, headers] of [
  ["resume", "word ", MARKED],
  ["resume, not ASCII", "海 ", MARKED],
  ["check the ending", "word ", TYPE],
]) {
  const frames = headers === MARKED ? [...framesOf(word, true), ": end\n"] : framesOf(word, false);
  for (const size of [0, 16384]) {
    const rates = await race(chunksOf(frames, size), headers);
    rows.push({ work, case: size ? "16 kB chunks" : "an event a chunk", ...rates });
  }
}
console.log(JSON.stringify(rows));
