// What outlives a reload, the token above all. It is this tab's alone, and goes with it.

import { setText } from "./dom.js";

// Consoles behind different prefixes share an origin.
const keyOf = (name) => `midstream:${location.pathname}:${name}`;

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.removeItem(keyOf(name));
    if (value) sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {
    // Storage is full or forbidden, so a reload begins afresh.
  }
}

/** The token, if there is one. It is taken out of the address and the tab's history. */
export function findToken() {
  const given = new URLSearchParams(location.search).get("token");
  history.replaceState(null, "", location.pathname + location.hash);
  if (given) remember("token", given);
  return given || recall("token");
}

/** Shows the form, and resolves to what the user enters. */
export function askForToken(wasRefused) {
  const gate = document.getElementById("gate");
  const input = gate.querySelector("input");
  remember("token", null);
  const refusal =
    "The server refused that token. Unless --token is set, each start makes a new one.";
  gate.hidden = false;
  setText(document.getElementById("refusal"), wasRefused ? refusal : "");
  input.value = "";
  input.focus();
  return new Promise((resolve) => {
    input.form.onsubmit = (event) => {
      event.preventDefault();
      const query = input.value.match(/\?(token=[^\s#]+)/)?.[1];
      const token = new URLSearchParams(query).get("token") ?? input.value.trim();
      input.value = "";
      gate.hidden = true;
      remember("token", token);
      resolve(token);
    };
  });
}
