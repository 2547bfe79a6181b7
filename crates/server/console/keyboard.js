// The bytes that a terminal sends for a key.

const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
const LETTERS = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
  F1: "P",
  F2: "Q",
  F3: "R",
  F4: "S",
};
const NUMBERS = {
  Insert: 2,
  Delete: 3,
  PageUp: 5,
  PageDown: 6,
  F5: 15,
  F6: 17,
  F7: 18,
  F8: 19,
  F9: 20,
  F10: 21,
};

/** Undefined for a key that types text, or that is left to the browser. */
export function sequence(event, applicationKeys) {
  const { key, shiftKey, altKey, ctrlKey } = event;
  if (event.metaKey || event.isComposing || event.getModifierState("AltGraph")) return undefined;
  // Shift with Tab leads out of the terminal, and with the others copies and pastes.
  if (shiftKey && (key === "Tab" || key === "Insert" || (ctrlKey && key.length === 1)))
    return undefined;
  const modifiers = 1 + shiftKey + 2 * altKey + 4 * ctrlKey;
  const meta = altKey ? "\x1b" : "";
  if (key in LETTERS) {
    if (modifiers > 1) return `\x1b[1;${modifiers}${LETTERS[key]}`;
    return `\x1b${applicationKeys || key[0] === "F" ? "O" : "["}${LETTERS[key]}`;
  }
  if (key in NUMBERS) return `\x1b[${NUMBERS[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  if (key in PLAIN) return meta + PLAIN[key];
  if (ctrlKey && /^[ @-_a-uw-z]$/.test(key))
    return meta + String.fromCharCode(key.charCodeAt(0) & 31);
  return altKey && /^[!-~]$/.test(key) ? meta + key : undefined;
}
