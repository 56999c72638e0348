import { HttpAgent } from "@ag-ui/client";
import { resumableFetch } from "midstream-client";

export async function ask(chatUrl, question, subscriber) {
  const agent = new HttpAgent({
    url: `${chatUrl}/ag-ui`,
    fetch: resumableFetch({ location: `${chatUrl}/stream` }),
  });
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content: question });
  return agent.runAgent({}, subscriber);
}
