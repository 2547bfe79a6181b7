// The lines of a text file's diff.

import { h } from "./dom.js";
import { legible } from "./format.js";
import { paged } from "./paged.js";

const PAGE = 1000;
const [LONG_LINE, AROUND] = [2000, 200];
const STYLES = { "+": ".plus", "-": ".minus", " ": "" };

/** The rows of a patch's last file, with their numbers on both sides. A gap has no `sign`. */
export function parse(patch) {
  let [rows, numbers] = [[], undefined];
  for (const line of patch.split("\n")) {
    const [sign, start] = [line[0], /^@@ -(\d+)\S* \+(\d+)/.exec(line)];
    if (line.startsWith("diff --git ")) [rows, numbers] = [[], undefined];
    else if (start) {
      if (numbers) rows.push({});
      numbers = [Number(start[1]), Number(start[2])];
    } else if (numbers && sign === "\\") rows.at(-1).end = "none";
    else if (numbers && sign in STYLES) {
      const [old, now] = [sign !== "+" && numbers[0]++, sign !== "-" && numbers[1]++];
      const end = line.endsWith("\r") ? "CRLF" : "LF";
      rows.push({ sign, old, now, end, text: line.slice(1).replace(/\r$/, "") });
    }
  }
  return rows;
}

/** How the line ends changed, if nothing else did. */
export function lineEnds(rows) {
  const sides = ["+", "-"].map((other) => rows.filter(({ sign }) => sign && sign !== other));
  const [old, now] = sides;
  if (old.length !== now.length || old.some(({ text }, at) => text !== now[at].text)) return null;
  const changes = old.map(({ end }, at) => [end, now[at].end]).filter(([was, is]) => was !== is);
  const kinds = new Set(changes.map(([was, is]) => `from ${was} to ${is}`));
  return changes.flat().includes("none") ? null : [...kinds].join(" and ");
}

/** Where as many lines came as went, maps each to its counterpart. */
function pairs(rows) {
  const found = new Map();
  const signs = rows.map(({ sign }) => sign ?? " ").join("");
  for (const { 1: gone, 2: come, index } of signs.matchAll(/(-+)(\+*)/g)) {
    if (gone.length !== come.length) continue;
    for (let at = index; at < index + gone.length; at++) {
      found.set(rows[at], rows[at + gone.length]).set(rows[at + gone.length], rows[at]);
    }
  }
  return found;
}

/** Splits a line into what it shares with another at each end, and what lies between. */
function split(text, other) {
  const [own, theirs] = [[...text], [...other]];
  const shorter = Math.min(own.length, theirs.length);
  let [start, end] = [0, 0];
  while (start < shorter && own[start] === theirs[start]) start++;
  while (start + end < shorter && own.at(-1 - end) === theirs.at(-1 - end)) end++;
  const stop = own.length - end;
  return [own.slice(0, start), own.slice(start, stop), own.slice(stop)].map((part) =>
    part.join(""),
  );
}

function marked(text, other) {
  let [start, middle, end] = other === undefined ? ["", text, ""] : split(text, other);
  const isPartial = Boolean(start || end) || !text.trim();
  if (text.length > LONG_LINE) {
    const cut = (part, most) => (part.length > most ? `${part.slice(0, most)} […]` : part);
    if (start.length > AROUND) start = `[…] ${start.slice(-AROUND)}`;
    [middle, end] = [cut(middle, LONG_LINE), cut(end, AROUND)];
  }
  return [
    legible(start),
    isPartial && middle ? h("mark", legible(middle)) : legible(middle),
    legible(end),
  ];
}

export function table(rows) {
  const counterparts = pairs(rows);
  const isMixed = ["LF", "CRLF"].every((kind) => rows.some(({ end }) => end === kind));
  function build(row) {
    if (!row.sign) return h("tr.gap", h("td", { colSpan: 3 }, "⋯"));
    const end = row.end === "none" ? "no line break" : isMixed && row.end === "CRLF" && "CRLF";
    const text = marked(row.text, counterparts.get(row)?.text);
    const cell = h("td", h("span.sign", row.sign), text, end && h("span.end", end));
    return h(`tr${STYLES[row.sign]}`, h("th", row.old), h("th", row.now), cell);
  }
  const body = h("tbody");
  return h(".scroll", { tabIndex: 0 }, h("table.diff", body), paged(body, rows, PAGE, build));
}
