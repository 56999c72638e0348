// What this page has received of a stream. It is plain data, so that it can outlive a reload.

import { newActivity, record } from "./activity.js";

const PART_CHARACTERS = 100_000;
// A part is trimmed in steps of this much, since each trim lays all of it out again.
const SLACK = 20_000;
const ALL_CHARACTERS = 250_000;
const MOST_PARTS = 200;

/** It has the events from seq `start` up to `next`. */
export function newProgress(id) {
  return {
    id,
    lastEventId: null,
    start: null,
    next: 0,
    activity: newActivity(),
    parts: [],
    hasMoreParts: false,
    facts: {},
    recognised: null,
    firstTokenAt: null,
    problem: null,
    ending: null,
  };
}

export function applyUpdate(progress, update, eventId) {
  progress.lastEventId = eventId ?? progress.lastEventId;
  progress.start ??= update.start ?? null;
  progress.next = update.next ?? progress.next;
  progress.facts = update.facts;
  progress.recognised = update.recognised;
  progress.firstTokenAt ??= update.first_token_at;
  progress.problem = update.problem;
  progress.ending = update.ending ?? null;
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
