// Streams an answer from a URL with each of the official SDKs, and prints the text or the error's name.
import Anthropic from "@anthropic-ai/sdk";
import { resumableFetch } from "midstream-client";
import OpenAI from "openai";

const messages = [{ role: "user", content: "Where do rivers go?" }];
const request = { model: "mock", stream: true };

async function ask(url) {
  const options = { apiKey: "test-key", maxRetries: 0, fetch: resumableFetch() };
  const openai = new OpenAI({ ...options, baseURL: `${url}/v1` });
  const anthropic = new Anthropic({ ...options, baseURL: url });
  const calls = {
    chat: () => openai.chat.completions.create({ ...request, messages }),
    responses: () => openai.responses.create({ ...request, input: messages }),
    anthropic: () => anthropic.messages.create({ ...request, messages, max_tokens: 100 }),
  };
  const answers = {};
  for (const [name, call] of Object.entries(calls)) {
    const answer = (answers[name] = { text: "" });
    try {
      for await (const { choices, delta } of await call()) {
        const piece = choices?.[0]?.delta.content ?? delta?.text ?? delta;
        if (typeof piece === "string") answer.text += piece;
      }
    } catch (error) {
      answer.error = (error.cause ?? error).name;
    }
  }
  return answers;
}

console.log(JSON.stringify(await ask(process.argv[2])));
