// The raw events, a page at a time, so that a stream of any length costs the same.

import { call, sleep } from "./api.js";
import { element, endFollower, onPress, setEnabled, setText } from "./dom.js";
import { duration, number } from "./format.js";

const PAGE = 100;
const PAUSE_MS = 150;
const RETRY_MS = 1000;

export class EventsView {
  #slots;
  #onChange;
  #followEnd;
  /** The seq that the page begins at; `null` follows the newest. */
  #pinned = null;
  #shown = { start: 0, stop: 0 };
  #loading = false;

  /** `onChange` asks for another `render`. */
  constructor(slots, onChange) {
    this.#slots = slots;
    this.#onChange = onChange;
    this.#followEnd = endFollower(slots.eventScroller);
    const turn = (start) => {
      this.#pinned = start;
      onChange();
    };
    onPress(slots.first, () => turn(0));
    onPress(slots.earlier, () => turn(this.#shown.start - PAGE));
    onPress(slots.later, () => turn(this.#shown.stop));
    onPress(slots.latest, () => {
      slots.eventScroller.scrollTop = slots.eventScroller.scrollHeight;
      turn(null);
    });
  }

  /** It shows no event that the connection has not delivered, so a cut stops it too. */
  render(status, progress) {
    const end = progress.next + (progress.addsError ? 1 : 0);
    const oldest = Math.min(status.first, end);
    const start = Math.max(oldest, this.#pinned ?? end - PAGE);
    const stop = Math.min(start + PAGE, end);
    const shown = this.#shown;
    const { first, earlier, later, latest } = this.#slots;
    setEnabled(first, shown.start > oldest);
    setEnabled(earlier, shown.start > oldest);
    setEnabled(later, this.#pinned !== null && shown.stop < end);
    setEnabled(latest, this.#pinned !== null);
    const isShown = start === shown.start && stop === shown.stop;
    if (!isShown && !this.#loading) this.#load(status, start, stop);
  }

  async #load({ stream_id: id, created_at: began }, start, stop) {
    const { rows, eventScroller, range, unloaded } = this.#slots;
    const shown = this.#shown;
    const continues = shown.start <= start && start < shown.stop && shown.stop <= stop;
    this.#loading = true;
    try {
      const { events } = await call("events", { id, start: continues ? shown.stop : start, stop });
      const change = () => {
        for (const row of [...rows.children]) if (!continues || row.value < start) row.remove();
        rows.append(...events.map((event) => rowOf(event, began)));
      };
      if (this.#pinned !== null) {
        change();
        if (start !== shown.start) eventScroller.scrollTop = 0;
      } else if (!this.#followEnd(change)) {
        this.#pinned = start; // or rows would leave under someone who has scrolled up to read
      }
      this.#shown = { start, stop };
      setText(range, start < stop ? `Events ${number(start)} to ${number(stop - 1)}` : "No events");
      setText(unloaded, "");
      await sleep(PAUSE_MS);
    } catch (error) {
      setText(unloaded, `Could not load more. ${error.message}`);
      await sleep(RETRY_MS);
    }
    this.#loading = false;
    this.#onChange();
  }
}

function rowOf({ seq, at, event, data, omitted }, began) {
  const name = event ? [element("b", "", event)] : [];
  const rest = omitted ? [element("span", "quiet", ` … and ${number(omitted)} more bytes`)] : [];
  const row = element(
    "li",
    "",
    element("span", "", String(seq)),
    element("span", "quiet", duration(at - began)),
    element("div", "", ...name, element("span", "data", data), ...rest),
  );
  row.value = seq;
  return row;
}
