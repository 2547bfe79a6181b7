// The bytes that a terminal sends for a key, and its keys for the clipboard.

const MODIFIERS = ["Shift", "Control", "Alt", "AltGraph", "Meta", "CapsLock"];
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
function sequence(event, applicationKeys) {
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
  // On a Mac, Option is how many layouts type @, | and brackets.
  const isMeta = altKey && !navigator.platform.startsWith("Mac");
  return isMeta && /^[!-~]$/.test(key) ? meta + key : undefined;
}

/** Calls `send` with what is typed or pasted anywhere in `view`. `modes` gives the terminal's. */
export function onKeys(view, input, modes, send) {
  const focus = () => input.focus({ preventScroll: true });
  // A selection takes the focus from `input` to `view`, and focusing `input` would clear it.
  view.onclick = () => getSelection().isCollapsed && focus();
  view.onkeydown = (event) => {
    const { key, ctrlKey, shiftKey, metaKey } = event;
    if (ctrlKey && shiftKey && key.toLowerCase() === "c") {
      event.preventDefault();
      // `navigator.clipboard` exists only with TLS or on localhost.
      return void document.execCommand("copy");
    }
    if (MODIFIERS.includes(key) || (metaKey && key !== "v")) return;
    focus();
    const text = sequence(event, modes().application_keys);
    if (text === undefined) return;
    event.preventDefault();
    send(text);
  };
  const typed = (event) => {
    if (event.isComposing) return;
    send(input.value);
    input.value = "";
  };
  input.oninput = typed;
  input.addEventListener("compositionend", typed);
  view.onpaste = (event) => {
    event.preventDefault();
    const text = event.clipboardData.getData("text").replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
    send(modes().bracketed_paste ? `\x1b[200~${text}\x1b[201~` : text);
  };
}
