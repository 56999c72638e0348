// When a stream's events came, in bounded memory however many there are.

const MOST_BINS = 2048;
const MOST_GAPS = 50;

/** A silence of so many seconds between two events is a gap. */
export const GAP = 1;

/** `bins` counts the events in each `width` seconds from `origin` on. */
export function newActivity() {
  return { origin: null, last: null, width: 0.001, bins: [], gaps: [], gapCount: 0 };
}

export function record(activity, time, events) {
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
