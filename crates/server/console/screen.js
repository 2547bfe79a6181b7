// Paints a terminal's screens, which the server emulates.

import { fill, h } from "./dom.js";

const KEPT_ROWS = 5000;
const [FLOOD_ROWS, LULL_MS] = [200, 200];
const MOST_CELLS = 1000;
const BASIC =
  "#3b4248 #f0776c #7ec98f #e9bd68 #6cb0f0 #c792ea #5cc8d4 #d5dadd #7d878e #ff9c93 #a2e6b1 #ffd98f #9ccbfa #dfb7f7 #8fe3ec #ffffff".split(
    " ",
  );

function colour(name) {
  if (!name || name[0] === "#") return name;
  if (name < 16) return BASIC[name];
  if (name >= 232) return `rgb(${Array(3).fill(8 + 10 * (name - 232))})`;
  const level = (step) => (step ? 55 + 40 * step : 0);
  return `rgb(${[36, 6, 1].map((unit) => level(Math.floor((name - 16) / unit) % 6))})`;
}

function span({ text, width, foreground, background, styles = [] }) {
  const element = h(["span", ...styles].join("."), text);
  const [ink, paper] = [colour(foreground), colour(background)];
  const swapped = { color: paper ?? "var(--screen)", background: ink ?? "var(--screen-ink)" };
  Object.assign(
    element.style,
    { width: `${width}ch` },
    styles.includes("inverse") ? swapped : { color: ink, background: paper },
  );
  return element;
}

/** Only a line's last row ends in a newline, so a wrapped line is copied as one. */
const paint = ({ spans, wraps }) => h(".terminal-row", spans.map(span), !wraps && "\n");

/** `cursor` is the element that stands at the cursor. */
export function terminalScreen(cursor) {
  const [past, present, probe] = [h(""), h(""), h("span.probe", "0".repeat(100))];
  const view = h(".terminal", { tabIndex: -1 }, probe, past, h(".screen", present, cursor));
  const scrollToEnd = () => (view.scrollTop = view.scrollHeight);
  const isAtEnd = () => view.scrollTop + view.clientHeight >= view.scrollHeight - 30;

  function measure() {
    const cell = probe.getBoundingClientRect();
    const fit = (room, each) => Math.max(2, Math.min(MOST_CELLS, Math.floor(room / each)));
    return {
      columns: fit(view.clientWidth, cell.width / 100),
      rows: fit(view.clientHeight, cell.height),
    };
  }

  /** A row that has not changed is left alone, so that a selection in it lasts. */
  function update(row, index) {
    const [old, version] = [present.children[index], JSON.stringify(row)];
    if (old?.version === version) return;
    const painted = Object.assign(paint(row), { version });
    if (old) old.replaceWith(painted);
    else present.append(painted);
  }

  /** Rows that have scrolled off the screen, and are not painted yet. */
  let [waiting, replacesPast, lull] = [[], false, undefined];

  function paintPast() {
    const follows = isAtEnd() || replacesPast;
    if (replacesPast) fill(past);
    past.append(...waiting.map(paint));
    for (let extra = past.children.length - KEPT_ROWS; extra > 0; extra--) past.firstChild.remove();
    [waiting, replacesPast] = [[], false];
    if (follows) scrollToEnd();
  }

  function show(screen) {
    const wasAtEnd = isAtEnd();
    const wrapped = new Set(screen.wrapped);
    const all = [...screen.scrolled, ...screen.rows];
    const rows = all.map((spans, index) => ({ spans, wraps: wrapped.has(index) }));
    if (screen.replaces_scrolled) [waiting, replacesPast] = [[], true];
    waiting = [...waiting, ...rows.splice(0, screen.scrolled.length)].slice(-KEPT_ROWS);
    // To paint all of a flood would leave the screen, and the effect of Ctrl+C, seconds behind.
    clearTimeout(lull);
    if (screen.scrolled.length > FLOOD_ROWS) lull = setTimeout(paintPast, LULL_MS);
    else paintPast();
    rows.forEach(update);
    while (present.children.length > rows.length) present.lastChild.remove();
    cursor.classList.toggle("unseen", !screen.cursor);
    const [column, row] = screen.cursor ?? [0, 0];
    cursor.style.translate = `${column}ch calc(${row} * var(--line))`;
    if (wasAtEnd || screen.replaces_scrolled) scrollToEnd();
  }

  view.oncopy = (event) => {
    if (getSelection().isCollapsed) return;
    event.preventDefault();
    event.clipboardData.setData("text/plain", getSelection().getRangeAt(0).toString());
  };
  return { view, measure, show, scrollToEnd };
}
