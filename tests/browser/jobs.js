// Runs in a page or in Node, and does the jobs that a test hands out. See conftest.py.
import { resumableFetch } from "midstream-client";

const JOBS = {
  ready() {},

  /** Reads a response, and after `count` events does what `then` says. */
  async read({ url, init, options, count, then }) {
    const caller = new AbortController();
    const result = { data: [], reconnects: 0 };
    const fetch = resumableFetch({ ...options, onReconnect: () => result.reconnects++ });
    JOBS.abort = () => caller.abort();
    try {
      const response = await fetch(url, { method: "POST", ...init, signal: caller.signal });
      result.status = response.status;
      const reader = response.body?.getReader();
      for (let read; reader && !(read = await reader.read()).done;) {
        const lines = new TextDecoder().decode(read.value).split("\n");
        const data = lines.filter((line) => line.startsWith("data: "));
        result.data.push(...data.map((line) => line.slice(6)));
        if (result.data.length >= count) {
          if (then === "abort") caller.abort();
          else if (then === "close") await reader.cancel();
          else break;
        }
      }
    } catch (error) {
      result.error = error.name;
    }
    return result;
  },

  /** Has a resume refused for an hour, and then fires an event. */
  async wake({ target, type }) {
    const headers = { "content-type": "text/event-stream", "midstream-heartbeat": "15" };
    const answers = [
      new Response("", { headers }),
      new Response("", { status: 503, headers: { "retry-after": "3600" } }),
      new Response("data: back\nid: a:0\n\n: end\n", { headers }),
    ];
    const fire = () => globalThis[target].dispatchEvent(new Event(type));
    const fetch = resumableFetch({
      fetch: async () => answers.shift(),
      onReconnect: ({ delay }) => delay > 60 && setTimeout(fire),
    });
    return (await fetch("feed")).text();
  },
};

const desk = globalThis.document?.body.dataset.desk ?? process.argv[2];
for (;;) {
  const job = await (await fetch(desk)).json();
  if (!job) continue;
  if (job.name === "reload") {
    location.reload();
    break;
  }
  const work = async () => JOBS[job.name](job.arguments);
  work()
    .catch((error) => ({ error: `${error}` }))
    .then((result) => fetch(desk, { method: "POST", body: JSON.stringify({ ...job, result }) }));
}
