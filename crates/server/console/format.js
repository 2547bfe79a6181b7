// Values as people read them.

/** Spells out what is invisible or would reorder the text, and bytes that are not UTF-8. */
export function shown(text) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text
    .replace(/\0([0-9a-f]{2})/g, "\\x$1")
    .replace(/[\p{Cc}\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/gu, escape);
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
