// The list of streams: its filters, its pages and its rows.
//
// Rows are changed in place, so that focus and selection stay. While the pointer is over the list,
// none is added or removed. The open row and the focused one stay, too, until the user asks for
// another page, and rows that stay although the page no longer has them are kept current.

import { call, now } from "./api.js";
import {
  instantiate,
  onPress,
  setEnabled,
  setState,
  setText,
  slotsOf,
  useArrowKeys,
} from "./dom.js";
import { age, counts, duration, number, shorten } from "./format.js";
import { recall, remember } from "./session.js";

const PAGE_ROWS = 50;
const SCAN_MS = 500;

export function addressOf(id) {
  return `#${new URLSearchParams({ stream: id })}`;
}

/** One page of the streams that match. `trail` has the places at which the pages up to it begin. */
class ListPage {
  streams = [];
  /** Where the next page begins; `null` on the last. */
  next = null;
  isSearching = false;
  #flawed = new Map();
  #afterNewest = null;
  #unscanned;

  constructor(filter, trail = []) {
    this.filter = filter;
    this.trail = trail;
  }

  async load() {
    const page = await this.#ask("streams", this.trail.at(-1));
    if (this.filter.state === "failed") await this.#addFlawed(page);
    else Object.assign(this, { streams: page.streams, next: page.next });
  }

  /**
   * A stream may complete with a failed answer. Those are found by looking through the completed
   * ones: the newest on every load, and the rest once, as far back as this page reaches.
   */
  async #addFlawed(failed) {
    const scan = async (before) => {
      const { streams, next } = await this.#ask("flawed", before);
      for (const [id, status] of this.#flawed) {
        if (isWithin(status, before, next)) this.#flawed.delete(id);
      }
      for (const status of streams) this.#flawed.set(status.stream_id, status);
      const all = [...failed.streams, ...this.#flawed.values()].sort(newestFirst);
      this.streams = all.slice(0, PAGE_ROWS);
      const last = this.streams.at(-1);
      this.next = all.length > PAGE_ROWS ? [last.created_at, last.stream_id] : failed.next;
      return next;
    };
    if (this.#afterNewest) await this.#dropGone();
    const afterNewest = (this.#afterNewest = await scan(this.trail.at(-1)));
    if (this.#unscanned === undefined) this.#unscanned = afterNewest;
    else {
      const deadline = performance.now() + SCAN_MS;
      while (this.#hasUnscanned() && performance.now() < deadline) {
        this.#unscanned = await scan(this.#unscanned);
      }
    }
    this.isSearching = this.#hasUnscanned();
  }

  /** Those that no load scans again are asked about in turn, until one is still there. */
  async #dropGone() {
    for (const [id, status] of this.#flawed) {
      if (!isWithin(status, this.#afterNewest, null)) continue;
      const found = await call("status", { id }).catch((error) => {
        if (error.status !== 404) throw error;
      });
      this.#flawed.delete(id);
      if (found?.stream.created_at === status.created_at) return this.#flawed.set(id, status);
    }
  }

  #hasUnscanned() {
    return this.#unscanned !== null && this.#unscanned[0] >= (this.next?.[0] ?? 0);
  }

  #ask(name, before = null) {
    return call(name, { ...this.filter, before: JSON.stringify(before) });
  }
}

export class StreamList {
  #slots = slotsOf(document.querySelector("nav"));
  #rows = new Map();
  #selected = null;
  #isPointedAt = false;
  /** The page that the user has asked for, and the last one that loaded. */
  #wanted;
  #shown = null;
  #refresh;

  /** `refresh` asks for a `load` soon. */
  constructor(refresh) {
    const { list, search, state, newer, older } = this.#slots;
    const turnTo = (filter, trail) => {
      this.#wanted = new ListPage(filter, trail);
      refresh();
    };
    this.#refresh = refresh;
    this.#wanted = new ListPage(recall("filter") ?? { search: "", state: "" });
    search.value = this.#wanted.filter.search;
    state.value = this.#wanted.filter.state;
    search.oninput = state.oninput = () => {
      turnTo({ search: search.value.trim(), state: state.value });
      remember("filter", this.#wanted.filter);
    };
    onPress(newer, () => turnTo(this.#shown.filter, this.#shown.trail.slice(0, -1)));
    onPress(older, () => turnTo(this.#shown.filter, [...this.#shown.trail, this.#shown.next]));
    useArrowKeys(list, () => this.#links(), ["ArrowUp", "ArrowDown"]);
    list.addEventListener("focusin", () => this.#mark());
    list.onpointerenter = () => (this.#isPointedAt = true);
    list.onpointerleave = () => {
      this.#isPointedAt = false;
      refresh();
    };
  }

  async load() {
    const page = this.#wanted;
    await page.load();
    if (page !== this.#wanted) return;
    if (page !== this.#shown) {
      this.#shown = page;
      for (const id of this.#rows.keys()) this.#remove(id);
      this.#slots.scroller.scrollTop = 0;
    }
    const unlisted = this.#showRows(page.streams);
    this.#showPager(page);
    if (page.isSearching) this.#refresh();
    // One at a time, since connections are few.
    for (const row of unlisted) if (page === this.#wanted) await this.#reload(row);
  }

  select(id) {
    this.#selected = id;
    this.#mark();
  }

  focus(id) {
    this.#rows.get(id)?.link.focus();
  }

  /** Returns the rows that stay although they are not among `streams`. */
  #showRows(streams) {
    const isHeld = this.#isPointedAt && this.#rows.size > 0;
    const unlisted = new Map(this.#rows);
    let waiting = 0;
    for (const status of streams) {
      unlisted.delete(status.stream_id);
      const row = this.#rows.get(status.stream_id) ?? (isHeld ? null : this.#add(status));
      if (row) fill(row, status);
      else waiting += 1;
    }
    for (const [id, row] of unlisted) {
      if (isHeld || id === this.#selected || row.link === document.activeElement) continue;
      this.#remove(id);
      unlisted.delete(id);
    }
    const more = waiting === PAGE_ROWS ? "+" : "";
    setText(this.#slots.news, waiting ? `${waiting}${more} new` : "");
    this.#mark();
    return unlisted.values();
  }

  #showPager({ filter, trail, next, isSearching }) {
    const { note, pager, page, newer, older } = this.#slots;
    const isAll = !filter.search && !filter.state && !trail.length;
    const absence = isAll ? "No streams yet." : "No stream matches.";
    if (isSearching) setText(note, "Looking through older streams…");
    else setText(note, this.#rows.size ? "" : absence);
    pager.hidden = !next && !trail.length;
    setText(page, `Page ${number(trail.length + 1)}`);
    setEnabled(newer, trail.length > 0);
    setEnabled(older, next !== null);
  }

  async #reload(row) {
    let { status } = row;
    const id = status.stream_id;
    try {
      if (!status.ended_at || id === this.#selected) status = (await call("status", { id })).stream;
    } catch (error) {
      if (error.status !== 404) throw error;
      status = { ...status, state: "gone", ended_at: status.ended_at ?? now() };
    }
    fill(row, status);
  }

  #add(status) {
    const row = instantiate("row");
    row.link.href = addressOf(status.stream_id);
    const older = [...this.#rows.values()].filter((other) => newestFirst(status, other.status) < 0);
    const [following] = older.sort((one, other) => newestFirst(one.status, other.status));
    this.#slots.list.insertBefore(row.root, following?.root ?? null);
    this.#rows.set(status.stream_id, row);
    return row;
  }

  #remove(id) {
    this.#rows.get(id).root.remove();
    this.#rows.delete(id);
  }

  #links() {
    return [...this.#slots.list.querySelectorAll("a")];
  }

  /** The list is one stop for Tab: the focused row, or else the selected or the first. */
  #mark() {
    const current = this.#rows.get(this.#selected)?.link;
    const all = this.#links();
    const stop = all.find((link) => link === document.activeElement) ?? current ?? all[0];
    for (const link of all) {
      link.tabIndex = link === stop ? 0 : -1;
      link.ariaCurrent = link === current ? "true" : null;
    }
  }
}

function newestFirst(one, other) {
  return other.created_at - one.created_at || (other.stream_id > one.stream_id ? 1 : -1);
}

/** Whether a stream comes after the place `before` in the list, and not after the place `last`. */
function isWithin(status, before, last) {
  const follows = ([time, id]) => newestFirst(status, { created_at: time, stream_id: id }) > 0;
  return (!before || follows(before)) && !(last && follows(last));
}

function fill(row, status) {
  const { title, model, reason, created_at: began, ended_at: ended } = status;
  const id = shorten(status.stream_id);
  row.status = status;
  setText(row.title, title || id);
  setState(row.state, status.state);
  // Of a model's path, the end says the most.
  setText(row.about, [title && id, model.split("/").at(-1)].filter(Boolean).join(" · "));
  setText(row.age, age(now() - began));
  setText(row.outcome, reason || counts(status));
  row.outcome.classList.toggle("reason", reason !== "");
  row.outcome.title = reason;
  setText(row.duration, ended ? `took ${duration(ended - began)}` : "");
}
