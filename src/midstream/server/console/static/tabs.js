// A row of tabs that follow the focus. The choice holds across streams and reloads.

import { useArrowKeys } from "./dom.js";
import { recall, remember } from "./storage.js";

export function useTabs(tablist, onChange) {
  const tabs = [...tablist.children];
  const choose = (chosen) => {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
    remember("tab", chosen.id);
    onChange();
  };
  for (const tab of tabs) tab.onclick = tab.onfocus = () => choose(tab);
  useArrowKeys(tablist, () => tabs, ["ArrowLeft", "ArrowRight"]);
  choose(tabs.find((tab) => tab.id === recall("tab")) ?? tabs[0]);
}
