// What outlives a reload: it is this tab's alone, and goes with it.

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
