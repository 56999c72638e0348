// What this page has received of a stream. It is plain data, so that it can outlive a reload.

const PART_CHARACTERS = 100_000;
// A part is trimmed in steps of this much, since each trim lays all of it out again.
const SLACK = 20_000;
const ALL_CHARACTERS = 250_000;
const MOST_PARTS = 200;

/** It has the events from seq `start` up to `next`, of the stream that began at `createdAt`. */
export function newProgress(id) {
  return {
    id,
    createdAt: null,
    lastEventId: null,
    start: null,
    next: 0,
    activity: newActivity(),
    parts: [],
    hasMoreParts: false,
    facts: {},
    recognised: null,
    firstTokenAt: null,
    leftOut: 0,
    ending: null,
    addsError: false,
  };
}

export function applyUpdate(progress, update, eventId) {
  progress.lastEventId = eventId ?? progress.lastEventId;
  progress.start ??= update.start ?? null;
  progress.next = update.next ?? progress.next;
  progress.facts = update.facts;
  progress.recognised = update.recognised;
  progress.firstTokenAt ??= update.first_token_at;
  progress.leftOut = update.left_out;
  progress.ending = update.ending ?? null;
  progress.addsError = update.adds_error ?? false;
  for (const [time, events] of update.times ?? []) record(progress.activity, time, events);
  for (const change of update.parts) applyChange(progress, change);
  shortenLongest(progress.parts);
}

/** A part's `revision` rises whenever its text does anything but grow. */
function applyChange(progress, { key, kind, title, text, omitted, replace }) {
  let part = progress.parts.find((other) => other.key === key);
  if (!part) {
    progress.hasMoreParts = progress.parts.length === MOST_PARTS;
    if (progress.hasMoreParts) return;
    part = { key, kind, title, text: "", omitted: 0, revision: 0 };
    progress.parts.push(part);
  }
  if (replace || omitted) {
    part.omitted = omitted + (replace ? 0 : part.omitted + part.text.length);
    part.text = "";
    part.revision += 1;
  }
  part.text += text;
  if (part.text.length > PART_CHARACTERS + SLACK) keepEnd(part, PART_CHARACTERS);
}

function shortenLongest(parts) {
  while (parts.reduce((sum, { text }) => sum + text.length, 0) > ALL_CHARACTERS) {
    const longest = parts.reduce((one, next) => (next.text.length > one.text.length ? next : one));
    keepEnd(longest, longest.text.length >> 1);
  }
}

function keepEnd(part, characters) {
  part.omitted += part.text.length - characters;
  part.text = part.text.slice(-characters);
  part.revision += 1;
}

// When the events came, in bounded memory however many there are.

const MOST_BINS = 2048;
const MOST_GAPS = 50;

/** A silence of so many seconds between two events is a gap. */
export const GAP = 1;

/** `bins` counts the events in each `width` seconds from `origin` on. */
function newActivity() {
  return { origin: null, last: null, width: 0.001, bins: [], gaps: [], gapCount: 0 };
}

function record(activity, time, events) {
  // A writer's clock may be set back.
  const at = Math.max(time, activity.last ?? time);
  activity.origin ??= at;
  if (at - (activity.last ?? at) >= GAP) addGap(activity, activity.last, at);
  activity.last = at;
  while (at - activity.origin >= activity.width * MOST_BINS) {
    activity.bins = merge(activity.bins, 2);
    activity.width *= 2;
  }
  const index = Math.floor((at - activity.origin) / activity.width);
  while (activity.bins.length <= index) activity.bins.push(0);
  activity.bins[index] += events;
}

/** The sums of each `size` bins. */
export function merge(bins, size) {
  const merged = new Array(Math.ceil(bins.length / size)).fill(0);
  bins.forEach((events, index) => (merged[Math.floor(index / size)] += events));
  return merged;
}

/** When the event at `position` among those recorded came; `null` if it has not. */
export function timeOf(activity, position) {
  const index = activity.bins.findIndex((events) => (position -= events) < 0);
  return index < 0 ? null : activity.origin + index * activity.width;
}

/** Keeps the longest gaps, longest first. */
function addGap(activity, from, to) {
  activity.gapCount += 1;
  activity.gaps = [...activity.gaps, { from, to }]
    .sort((one, other) => other.to - other.from - (one.to - one.from))
    .slice(0, MOST_GAPS);
}
