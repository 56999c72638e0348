// The list of streams. Rows are changed in place, so that focus and selection stay.

import { now } from "./api.js";
import { instantiate, setState, setText, useArrowKeys } from "./dom.js";
import { age, counts, number, shorten } from "./format.js";

const list = document.getElementById("list");
const rows = new Map();
const links = () => [...list.querySelectorAll("a")];
let selected = null;

useArrowKeys(list, links, ["ArrowUp", "ArrowDown"]);
list.addEventListener("focusin", mark);

export function addressOf(id) {
  return `#${new URLSearchParams({ stream: id })}`;
}

export function showStreams(streams, hasMore) {
  const listed = new Set(streams.map((status) => status.stream_id));
  for (const [id, row] of rows) {
    if (listed.has(id) || row.root.contains(document.activeElement)) continue;
    row.root.remove();
    rows.delete(id);
  }
  let previous = null;
  for (const status of streams) {
    const row = rows.get(status.stream_id) ?? addRow(status.stream_id, previous);
    setState(row.state, status.state);
    setText(row.counts, counts(status));
    setText(row.age, age(now() - status.created_at));
    previous = row.root;
  }
  const total = `${hasMore ? "newest " : ""}${number(streams.length)}`;
  setText(document.getElementById("list-count"), streams.length ? total : "");
  document.getElementById("list-empty").hidden = rows.size > 0;
  mark();
}

export function select(id) {
  selected = id;
  mark();
}

export function focusRow(id) {
  rows.get(id)?.link.focus();
}

function addRow(id, previous) {
  const row = instantiate("row");
  row.link = row.root.firstElementChild;
  row.link.href = addressOf(id);
  row.name.textContent = shorten(id);
  if (previous) previous.after(row.root);
  else list.prepend(row.root);
  rows.set(id, row);
  return row;
}

/** The list is one stop for Tab: the focused row, or else the selected or the first. */
function mark() {
  const current = rows.get(selected)?.link;
  const all = links();
  const stop = all.includes(document.activeElement) ? document.activeElement : (current ?? all[0]);
  for (const link of all) {
    link.tabIndex = link === stop ? 0 : -1;
    link.ariaCurrent = link === current ? "true" : null;
  }
}
