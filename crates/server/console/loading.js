// Showing what comes from the server: once, or whenever it changes.

import { pause } from "./api.js";
import { dismiss, fill, h, hint, problem } from "./dom.js";

const AGAIN_MS = 2000;
const SLOW_TURNS = 5;
const SLOW = `The server is slow to answer, so this page may be out of date. Six downloads or uploads
  at once take all of a browser's connections.`;

/** An element that shows what `load` gives, or why it failed. It outlasts an outage. */
export function later(load) {
  const element = h("", hint("Loading…"));
  async function attempt() {
    try {
      fill(element, await load());
    } catch (error) {
      fill(element, problem(error));
      if (error.code === "unavailable")
        setTimeout(() => element.isConnected && attempt(), AGAIN_MS);
    }
  }
  attempt();
  return element;
}

/**
 * Calls `show` whenever what `load` gives has changed, until `signal` aborts. `banner` tells of a
 * failure for as long as it lasts. `refresh` looks again at once.
 */
export function follow(signal, load, show, everyMs = 2000) {
  const [failure, slow] = [h(""), h("p.warning.slow", { role: "status", hidden: true }, SLOW)];
  let [shown, latest] = [undefined, 0];
  async function refresh() {
    const turn = ++latest;
    try {
      const value = await load();
      if (turn !== latest || signal.aborted) return;
      const text = JSON.stringify(value);
      // What kept this from loading has most likely been that action's trouble too.
      if (failure.firstChild) dismiss();
      fill(failure);
      if (text !== shown) show(value);
      shown = text;
    } catch (error) {
      if (turn === latest && !signal.aborted) fill(failure, problem(error));
    }
  }
  (async () => {
    for (; !signal.aborted; await pause(failure.firstChild ? AGAIN_MS : everyMs, signal)) {
      if (document.hidden && latest) continue;
      const timer = setTimeout(() => (slow.hidden = false), SLOW_TURNS * everyMs);
      await refresh();
      clearTimeout(timer);
      slow.hidden = true;
    }
  })();
  return { banner: h("", failure, slow), refresh };
}
