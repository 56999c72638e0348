// Building the page. Strings only ever become text nodes.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** The slots of a copy of a template. */
export function instantiate(id) {
  return slotsOf(document.getElementById(id).content.firstElementChild.cloneNode(true));
}

/** `root`, and its elements by their `data-slot`. */
export function slotsOf(root) {
  const slots = [...root.querySelectorAll("[data-slot]")].map((node) => [node.dataset.slot, node]);
  return { root, ...Object.fromEntries(slots) };
}

/** Writing the same text again would drop a selection, and make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setState(node, state) {
  setText(node, state);
  node.dataset.state = state;
}

/** Unlike `disabled`, this lets a button keep the focus. */
export function setEnabled(button, enabled) {
  button.ariaDisabled = String(!enabled);
}

export function onPress(button, action) {
  button.addEventListener("click", () => button.ariaDisabled === "true" || action());
}

/** As `onPress`, but deaf to the second click of a double click, and until `action` is done. */
export function onPressOnce(button, action) {
  button.addEventListener("click", async ({ detail: clicks }) => {
    if (clicks > 1 || button.ariaDisabled === "true") return;
    setEnabled(button, false);
    await action();
    setEnabled(button, true);
  });
}

/** Lets the arrow keys, Home and End move the focus among `items()`. */
export function useArrowKeys(container, items, [previous, next]) {
  container.addEventListener("keydown", (event) => {
    const all = items();
    const index = all.indexOf(event.target);
    const steps = { [previous]: index - 1, [next]: index + 1, Home: 0, End: all.length - 1 };
    if (!(event.key in steps) || event.altKey || event.metaKey) return;
    event.preventDefault();
    all[steps[event.key]]?.focus();
  });
}

/**
 * Returns a function that makes a change inside `scroller` and keeps its end in view, from when the
 * user scrolls to the end until they scroll up. The function says whether it does so now.
 */
export function endFollower(scroller) {
  let follows = true;
  let top = 0;
  return (change) => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) follows = true;
    else if (scroller.scrollTop < top) follows = false;
    change();
    if (follows) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
    return follows;
  };
}

/** Makes a row of tabs follow the focus, beginning with the one whose id is `first`. */
export function useTabs(tablist, first, onChoice) {
  const tabs = [...tablist.children];
  const choose = (chosen) => {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
    onChoice(chosen.id);
  };
  for (const tab of tabs) tab.onclick = tab.onfocus = () => choose(tab);
  useArrowKeys(tablist, () => tabs, ["ArrowLeft", "ArrowRight"]);
  choose(tabs.find((tab) => tab.id === first) ?? tabs[0]);
}
