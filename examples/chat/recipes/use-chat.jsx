import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { resumableFetch } from "midstream-client";
import { useState } from "react";

/** Gives each `finish` a reason, so that only a stopped answer ends without one. */
class Transport extends DefaultChatTransport {
  processResponseStream(body) {
    const transform = (part, parts) =>
      parts.enqueue(part.type === "finish" ? { finishReason: "other", ...part } : part);
    return super.processResponseStream(body).pipeThrough(new TransformStream({ transform }));
  }
}

/** `turns` is the JSON of `GET /chats/{id}`. */
export function Chat({ id, turns }) {
  const url = `/chats/${id}/stream`;
  const last = turns.at(-1);
  const [ending, setEnding] = useState(last?.state);
  const { messages, sendMessage, status, error } = useChat({
    id,
    messages: turns.flatMap(toMessages),
    // Otherwise a slow look for a stream could find the answer to this page's own question.
    resume: last?.state === "running",
    transport: new Transport({
      api: `/chats/${id}/ai-sdk`,
      // useChat aborts its request when it unmounts, which must not stop the answer.
      fetch: resumableFetch({ location: url, cancelOnClose: false }),
      // By its id, the answer is found even if it has ended since `turns` was loaded.
      prepareReconnectToStreamRequest: () => ({ api: `${url}?midstream=${last.stream_id}` }),
    }),
    onFinish: ({ isError, finishReason }) =>
      setEnding(isError ? "failed" : finishReason ? "completed" : "cancelled"),
  });
  const busy = status === "submitted" || status === "streaming" || (ending === "running" && !error);

  function send(event) {
    event.preventDefault();
    sendMessage({ text: new FormData(event.target).get("question") });
    event.target.reset();
  }

  return (
    <form onSubmit={send}>
      {messages.map(({ id, role, parts }) => (
        <p key={id} className={role}>{parts.map((part) => part.text)}</p>
      ))}
      <p role="status">{!busy && NOTES[ending]} {error?.message}</p>
      <input name="question" aria-label="Question" required />
      <button disabled={busy}>Send</button>
      <button disabled={!busy} type="button" onClick={() => fetch(url, { method: "DELETE" })}>
        Stop
      </button>
    </form>
  );
}

const NOTES = { cancelled: "Stopped", failed: "This answer is incomplete." };

const toMessages = ({ stream_id, question, answer }) =>
  Object.entries({ user: question, assistant: answer })
    .filter(([, text]) => text)
    .map(([role, text]) => ({ id: `${stream_id}-${role}`, role, parts: [{ type: "text", text }] }));
