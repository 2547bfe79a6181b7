// The end of what a command has printed, kept up to date while it runs.

import { get, pause, route } from "./api.js";
import { fill, h, hint, problem } from "./dom.js";
import { plainLines } from "./format.js";

const MOST_LINES = 2000;
const EVERY_MS = 1000;

export function output(id, { command, running }, signal) {
  const [above, screen] = [h(""), h("pre.output", { hidden: true, tabIndex: 0 })];
  const element = h(".printed", above, screen);

  let isDue = true;

  function show({ text, omitted }) {
    isDue = running;
    const lines = plainLines(text);
    const isCut = omitted > 0 || lines.length > MOST_LINES;
    const kept =
      lines
        .slice(omitted ? 1 : 0)
        .slice(-MOST_LINES)
        .join("\n") || lines[0];
    fill(
      above,
      isCut &&
        hint(kept ? "Only the end of its output is shown." : "Its output is no longer kept."),
    );
    if (kept === screen.textContent) return;
    const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 4;
    Object.assign(screen, { textContent: kept, hidden: !kept });
    if (isAtEnd) screen.scrollTop = screen.scrollHeight;
  }

  function fail(error) {
    isDue = running || error.code === "unavailable";
    const isForgotten = error.code === "not_found";
    fill(above, isForgotten ? hint("Its output is not kept here.") : problem(error));
  }

  const read = () =>
    get(route("sandboxes", id, "commands", command.id, "tail"), { signal }).then(show, fail);
  (async () => {
    await read();
    while (isDue && !signal.aborted && element.isConnected) {
      await pause(EVERY_MS, signal);
      if (!document.hidden) await read();
    }
  })();
  return element;
}
