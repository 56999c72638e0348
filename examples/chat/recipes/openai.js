import { resumableFetch } from "midstream-client";
import OpenAI from "openai";

export async function* ask(baseURL, model, question) {
  const openai = new OpenAI({ baseURL, fetch: resumableFetch() });
  const messages = [{ role: "user", content: question }];
  for await (const chunk of await openai.chat.completions.create({ model, messages, stream: true })) {
    yield chunk.choices[0]?.delta.content ?? "";
  }
}
