// Adds steps to a timeline: runs a command, or takes a snapshot.

import { post, route } from "./api.js";
import { dialog } from "./dialog.js";
import { button, field, h } from "./dom.js";

const MOST_ROWS = 12;
const SOON_MS = 400;

export function toolbar({ id, opened, refresh }) {
  const sandbox = route("sandboxes", id);
  // An input would join pasted lines into one.
  const script = h("textarea.code", {
    rows: 1,
    placeholder: "Run a command, and see what it changes",
    ariaLabel: "Command",
    spellcheck: false,
    autocapitalize: "off",
  });
  script.oninput = () => (script.rows = Math.min(MOST_ROWS, script.value.split("\n").length));
  script.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    run.click();
  };

  async function start() {
    const text = script.value;
    if (!text.trim()) return;
    const command = await post(`${sandbox}/commands`, { script: text, track: true });
    if (script.value === text) script.value = "";
    script.oninput();
    opened.set(command.id, true);
    await refresh();
    // Most commands have ended long before the page would look again.
    setTimeout(refresh, SOON_MS);
  }

  function snapshot() {
    const take = ({ name }) => post(`${sandbox}/snapshots`, { name: name.trim() || null });
    const name = field("Name", { name: "name", placeholder: "optional" });
    return dialog("Take a snapshot", name, "Take", take).then(refresh);
  }

  const run = button("Run", start, ".primary");
  return h(".toolbar.run", script, run, button("Snapshot", snapshot));
}
