// Waiting and asking again.

/** Resolves after `ms`, or as soon as `signal` is aborted. */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", wake);
  });
}

/**
 * Runs `step` every second while the tab is visible, one run at a time, until `signal` is aborted.
 * Returns a function that brings the next run forward.
 */
export function poll(step, signal) {
  let pause;
  const hurry = () => pause.abort();
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    while (!signal.aborted) {
      pause = new AbortController();
      if (!document.hidden) await step();
      await sleep(1000, pause.signal);
    }
  })();
  return hurry;
}
