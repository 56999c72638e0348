// Reads each case in a JSON list with its SDK, and prints what the callers saw.
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import Anthropic from "@anthropic-ai/sdk";
import { GoogleGenAI } from "@google/genai";
import { DefaultChatTransport } from "ai";
import { resumableFetch } from "midstream-client";
import OpenAI from "openai";

const messages = [{ role: "user", content: "Where do rivers go?" }];
const question = { model: "mock", stream: true };
const options = (baseURL, fetch) => ({ baseURL, fetch, apiKey: "key", maxRetries: 0 });
const google = (baseUrl, fetch) =>
  new GoogleGenAI({ apiKey: "key", httpOptions: { baseUrl, fetch } });

const readers = {
  async chat(url, fetch, seen) {
    const { completions } = new OpenAI(options(url, fetch)).chat;
    for await (const { choices } of await completions.create({ ...question, messages })) {
      seen.text += choices[0]?.delta.content ?? "";
    }
  },

  async responses(url, fetch, seen) {
    const { responses } = new OpenAI(options(url, fetch));
    for await (const event of await responses.create({ ...question, input: messages })) {
      if (event.type === "response.output_text.delta") seen.text += event.delta;
    }
  },

  async "agent-session"(url, fetch, seen) {
    const { events } = new OpenAI(options(url, fetch)).beta.agents.sessions;
    for await (const event of await events.stream("sess_1")) {
      if (event.type === "agent.session.turn.output_text.delta") seen.text += event.delta;
      if (event.type === "error") seen.reported.push(["`error` event", event.error.message]);
    }
  },

  async anthropic(url, fetch, seen) {
    const sdk = new Anthropic(options(url, fetch));
    for await (const event of await sdk.messages.create({ ...question, messages, max_tokens: 9 })) {
      if (event.type === "content_block_delta") seen.text += event.delta.text;
    }
  },

  async gemini(url, fetch, seen) {
    const request = { model: "mock", contents: "Hello" };
    for await (const chunk of await google(url, fetch).models.generateContentStream(request)) {
      seen.text += chunk.text;
    }
  },

  async interactions(url, fetch, seen) {
    const request = { ...question, input: "Hello" };
    for await (const event of await google(url, fetch).interactions.create(request)) {
      if (event.event_type === "step.delta") seen.text += event.delta.text;
      if (event.event_type === "error") seen.reported.push(["`error` event", event.error.message]);
    }
  },

  // `useChat` is a view of this class.
  async "ai-sdk"(api, fetch, seen) {
    const chat = new Chat({
      transport: new DefaultChatTransport({ api, fetch }),
      onError: (error) => seen.reported.push(["`onError`", error.message]),
      onFinish({ message, finishReason, isError }) {
        seen.text = message.parts.map((part) => part.text ?? "").join("");
        if (!isError && !finishReason) seen.reported.push(["no `finishReason`", null]);
      },
    });
    await chat.sendMessage({ text: "Hello" });
  },

  async "ag-ui"(url, fetch, seen) {
    await new HttpAgent({ url, fetch, threadId: "thread" }).runAgent(
      { runId: "run" },
      {
        onTextMessageContentEvent: ({ event }) => void (seen.text += event.delta),
        onRunErrorEvent: ({ event }) => void seen.reported.push(["`RUN_ERROR`", event.message]),
      },
    );
  },
};

async function read({ api, url, resumable }) {
  const seen = { text: "", reported: [] };
  await readers[api](url, resumable ? resumableFetch() : undefined, seen).catch((error) => {
    seen.reported.push([`\`${error.constructor.name}\``, error.message]);
  });
  return seen;
}

console.log(JSON.stringify(await Promise.all(JSON.parse(process.argv[2]).map(read))));
