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
