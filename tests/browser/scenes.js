// Calls whose outcome depends on a clock, a page or the runtime. Prints what each caller got.
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";

import { resumableFetch } from "midstream-client";

const URL = "http://127.0.0.1/chat";
const POST = { method: "POST", body: "Why?" };
const STREAM = `ms_${"5f".repeat(16)}`;
const FOREIGN = { "content-type": "text/event-stream" };
const LOCATED = { ...FOREIGN, "midstream-location": `?midstream=${STREAM}` };

let clock = 0;
performance.now = () => clock;
const anHourPasses = () => (clock += 3_600_000);

const located = (body) => () => new Response(body, { headers: LOCATED });
const whole = located(`data: a\nid: ${STREAM}:0\n\n: end\n`);
const unused = () => Response.json({ error: { type: "key_unused" } }, { status: 404 });
const lost = (code) => () => Promise.reject(new TypeError("lost", { cause: { code } }));
const late = (answer) => () => (anHourPasses(), answer());

/** A client whose requests get these answers in turn. */
const client = (...answers) =>
  resumableFetch({ fetch: async (input, init) => answers.shift()(input, init) });

const SCENES = {
  async "dropped after an hour of heartbeats"() {
    const notice = 'event: error\ndata: {"error":{"type":"reader_dropped"}}\n\n';
    const fetch = client(located(""), late(located(`: keep-alive\n${notice}`)), whole);
    return (await fetch(URL, POST)).text();
  },

  async "cut an hour after a look-up"() {
    const response = await client(lost(), located(""), whole)(URL, POST);
    anHourPasses();
    return response.text();
  },

  async "lost an hour after it was sent again"() {
    return (await client(lost(), unused, late(lost()), whole)(URL, POST)).text();
  },

  async "a bad certificate"() {
    return (await client(lost("DEPTH_ZERO_SELF_SIGNED_CERT"), whole)(URL, POST)).text();
  },

  async "a caller's id that is not ASCII"() {
    const echo = (_, { headers }) =>
      located(`data: ${Buffer.from(headers.get("last-event-id"), "latin1")}\n\n: end\n`)();
    const headers = { "last-event-id": Buffer.from("tâche:3").toString("latin1") };
    return (await client(located(""), echo)(URL, { headers })).text();
  },

  async "a Request aborted after a collection"() {
    setFlagsFromString("--expose-gc");
    const caller = new AbortController();
    const request = new Request(URL, { ...POST, signal: caller.signal });
    const abortAndAnswer = async (input, init) => {
      const sent = new Request(input, init);
      await new Promise(setImmediate);
      runInNewContext("gc")();
      caller.abort();
      sent.signal.throwIfAborted();
      return new Response("It went on.");
    };
    return (await client(abortAndAnswer, unused)(request)).text();
  },

  async "half of the headers on plain HTTP"() {
    Object.assign(globalThis, { location: { href: URL }, origin: "http://127.0.0.1" });
    const empty = new ReadableStream({ start: (body) => body.close() });
    return (await client(() => new Response(empty, { headers: FOREIGN }))(URL)).text();
  },
};

const outcomes = {};
for (const [name, scene] of Object.entries(SCENES)) {
  outcomes[name] = await scene().catch((error) => error.name);
}
console.log(JSON.stringify(outcomes));
