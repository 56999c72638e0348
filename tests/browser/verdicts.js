// For each [path, length] in a JSON file, whether the client calls that much of the file truncated.
import { readFileSync } from "node:fs";

import { resumableFetch } from "midstream-client";

const verdicts = [];
for (const [path, length] of JSON.parse(readFileSync(process.argv[2], "utf-8"))) {
  const body = readFileSync(path).subarray(0, length);
  const response = new Response(body, { headers: { "content-type": "text/event-stream" } });
  const fetch = resumableFetch({ fetch: async () => response });
  try {
    await (await fetch("http://127.0.0.1/")).body.pipeTo(new WritableStream());
    verdicts.push(false);
  } catch (error) {
    if (error.name !== "StreamTruncated") throw error;
    verdicts.push(true);
  }
}
console.log(JSON.stringify(verdicts));
