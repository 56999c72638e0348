// The timeline: events over time, with the first token, gaps and every reader's reconnections.

import { now } from "./api.js";
import { element, setText } from "./dom.js";
import { count, duration, number } from "./format.js";
import { GAP, merge, timeOf } from "./progress.js";

// The chart's own units, which it stretches to its box.
const WIDTH = 1000;
const HEIGHT = 100;
const BAR_PIXELS = 8;
const LABEL_PIXELS = 70;
const STEPS = [
  ...[0.001, 0.01, 0.1, 1].flatMap((unit) => [unit, 2 * unit, 5 * unit]),
  ...[10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 86_400],
];

export function drawTimeline(slots, status, progress, isDown) {
  const { activity, firstTokenAt } = progress;
  const pixels = slots.chart.clientWidth || WIDTH;
  const start = Math.min(status.created_at, activity.origin ?? Infinity);
  const end = Math.max(status.ended_at ?? now(), activity.last ?? 0, start + 0.01);
  const span = status.ended_at ? end - start : roomFor(end - start);
  const x = (time) => WIDTH * Math.min(1, Math.max(0, (time - start) / span));
  const band = (name, from, to) =>
    shape("rect", { class: name, x: x(from), width: Math.max(0, x(to) - x(from)), height: HEIGHT });
  const line = (name, time) => shape("line", { class: name, x1: x(time), x2: x(time), y2: HEIGHT });

  // A reader that merely begins at the oldest event kept has not reconnected.
  const first = progress.start ?? status.first;
  const resumes = status.resumes.filter((resume) => resume.after >= Math.max(first, status.first));
  const isCaughtUp = !isDown && progress.next >= status.events;
  const silence = isCaughtUp ? end - (activity.last ?? start) : 0;
  slots.chart.replaceChildren(
    ...(silence >= GAP ? [band("gap", end - silence, end)] : []),
    ...activity.gaps.map(({ from, to }) => band("gap", from, to)),
    // From the first event that the reader missed until it came back.
    ...resumes.map(({ at, after }) =>
      band("resume", timeOf(activity, after + 1 - first) ?? at, at),
    ),
    ...(isDown && activity.last ? [band("resume", activity.last, end)] : []),
    bars(activity, (span * BAR_PIXELS) / pixels, x),
    ...(firstTokenAt ? [line("first-token", firstTokenAt)] : []),
    ...resumes.map(({ at }) => line("resume", at)),
  );
  slots.axis.replaceChildren(...labels(span, pixels));

  const firstToken = firstTokenAt && `First token after ${duration(firstTokenAt - start)}`;
  const silent = silence >= GAP && `Silent for the last ${duration(Math.floor(silence))}`;
  caption(slots.firstToken, firstToken, "No first token");
  caption(slots.gaps, [describeGaps(activity), silent].filter(Boolean).join(". "), "No gaps");
  const older = status.resume_count - status.resumes.length;
  caption(slots.resumes, describeResumes(resumes, older, start), "No reconnections");
}

/** A running stream's axis grows in jumps, so that what is drawn stands still. */
function roomFor(seconds) {
  return 10 * 2 ** Math.max(0, Math.ceil(Math.log2(seconds / 10)));
}

function bars({ origin, width, bins }, barSeconds, x) {
  const size = Math.max(1, Math.round(barSeconds / width));
  const counts = merge(bins, size);
  const tallest = Math.max(4, ...counts);
  const outlines = counts.map((events, index) => {
    const from = origin + index * size * width;
    const top = HEIGHT * (0.96 - (0.68 * events) / tallest);
    return events ? `M${x(from)} ${HEIGHT}V${top}H${x(from + 0.7 * barSeconds)}V${HEIGHT}z` : "";
  });
  return shape("path", { class: "bars", d: outlines.join("") });
}

function labels(span, pixels) {
  const step = STEPS.find((seconds) => (seconds / span) * pixels >= LABEL_PIXELS) ?? span;
  return Array.from({ length: Math.floor((0.97 * span) / step) + 1 }, (_, index) => {
    const label = element("span", "", index ? duration(index * step) : "0");
    label.style.left = `${(100 * index * step) / span}%`;
    return label;
  });
}

function describeGaps({ gaps: [longest], gapCount }) {
  if (!longest) return null;
  const length = duration(longest.to - longest.from);
  return gapCount === 1 ? `1 gap of ${length}` : `${count(gapCount, "gap")}, the longest ${length}`;
}

/** The server keeps the latest `resumes`, and only counts the `older` ones. */
function describeResumes(resumes, older, start) {
  const last = resumes.at(-1);
  if (!last) return null;
  const total = resumes.length + older;
  const which = total === 1 ? "" : ", the last";
  const when = `at ${duration(last.at - start)}, after event ${number(last.after)}`;
  return `${count(total, "reconnection")}${which} ${when}`;
}

function caption(node, text, otherwise) {
  setText(node, text || otherwise);
  node.classList.toggle("none", !text);
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}
