// Numbers, times and ids in words.

export const number = new Intl.NumberFormat("en").format;

export function count(amount, noun) {
  return `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 99.95) return `${+seconds.toFixed(1)} s`;
  if (seconds < 6000) return `${+(seconds / 60).toFixed(1)} min`;
  return `${+(seconds / 3600).toFixed(1)} h`;
}

export function age(seconds) {
  if (seconds < 1) return "just now";
  if (seconds < 60) return `${Math.floor(seconds)} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  return `${Math.floor(seconds / 3600)} h ago`;
}

export function counts(status) {
  return `${count(status.events, "event")} · ${count(status.readers, "reader")}`;
}

/** A generated id by as much of it as the server's log shows. */
export function shorten(id) {
  return id.replace(/^(ms_[0-9a-f]{8})[0-9a-f]{24}/, "$1…");
}

/** A name for the stream's recording that no other has, and that is no key to the stream. */
export function fileName({ stream_id: id, created_at: began, first }) {
  const name = shorten(id).match(/[\p{L}\p{N}_]+/gu) ?? ["stream"];
  const time = new Date(began * 1000).toISOString().replace(/[-:.]/g, "");
  return `${name.join("-").slice(0, 60)}-${time}${first ? "-partial" : ""}.sse`;
}
