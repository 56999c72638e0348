// What an app would have around the recipes: it loads a conversation and shows it.
import { StrictMode } from "react";
import { createRoot } from "react-dom/client";

import { ask } from "../../examples/chat/recipes/ag-ui.js";
import { Chat } from "../../examples/chat/recipes/use-chat.jsx";

const root = createRoot(document.getElementById("root"));

async function show() {
  const id = location.hash.slice(1);
  const response = await fetch(`/chats/${id}`);
  const chat = response.ok ? <Chat key={id} id={id} turns={await response.json()} /> : "Sign in";
  root.render(<StrictMode>{chat}</StrictMode>);
}

window.askWithAgUi = ask;
window.onhashchange = show;
show();
