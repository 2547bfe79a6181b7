// Values as people read them.

const UNSEEN = /[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\u2060-\u2064\ufeff\u{e0000}-\u{e007f}]/gu;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])|\x07/g;

/** Spells out what is invisible or would reorder the text, and bytes that are not UTF-8. */
export const shown = (text) => spelled(text.replace(/\0([0-9a-f]{2})/g, "\\x$1"));

function spelled(text) {
  return text.replace(UNSEEN, (character) => {
    const digits = character.codePointAt(0).toString(16).padStart(4, "0");
    return digits.length > 4 ? `\\u{${digits}}` : `\\u${digits}`;
  });
}

/** As `shown`, but for a text's own tabs and line breaks. */
export const legible = (text) => text.replace(/[^\t\n]+/g, shown);

/** A program's output, without colours, and with only the last state of what it redrew. */
export function plainLines(text) {
  function last(line) {
    const kept = [];
    for (const character of line.split("\r").findLast(Boolean) ?? "") {
      if (character === "\b") kept.pop();
      else kept.push(character);
    }
    return kept.join("").replace(/[^\t]+/g, spelled);
  }
  return text.replace(ESCAPES, "").trimEnd().split("\n").map(last);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function age(since) {
  const minutes = Math.floor((Date.now() - since) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 2880
    ? `${Math.floor(minutes / 60)} h ago`
    : `${Math.floor(minutes / 1440)} days ago`;
}

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

/** The time if it is today, and otherwise the date. */
export function when(ms) {
  const date = new Date(ms);
  return (date.toDateString() === new Date().toDateString() ? TIME : DATE).format(date);
}

export const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString()} ${count === 1 ? one : many}`;

export const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
export const join = (folder, name) => `${folder.replace(/\/$/, "")}/${name}`;
export const nameOf = (sandbox) => sandbox.name ?? sandbox.id;
