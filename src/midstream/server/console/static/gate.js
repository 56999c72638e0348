// Where the token comes from: the address, this tab's storage, or the user.

import { setText } from "./dom.js";
import { recall, remember } from "./storage.js";

const gate = document.getElementById("gate");
const input = gate.querySelector("input");

/** The token, if there is one. It is taken out of the address and the tab's history. */
export function findToken() {
  const given = new URLSearchParams(location.search).get("token");
  history.replaceState(null, "", location.pathname + location.hash);
  if (given) remember("token", given);
  return given || recall("token");
}

/** Shows the form, and resolves to what the user enters. */
export function askForToken(wasRefused) {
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
