// A shell: starting it, finding it again, and sending it keys and sizes.

import { get, lines, pause, post, request, route } from "./api.js";
import { button, dismiss, fill, h, hint, problem, tellFailure } from "./dom.js";
import { onKeys } from "./keyboard.js";
import { terminalScreen } from "./screen.js";

const SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l";
/** Causes that pass by themselves. */
const PASSING = ["unavailable", "not_running"];

export function terminalTab(id, signal) {
  const [commands, remembered] = [route("sandboxes", id, "commands"), `sandbank-shell-${id}`];
  const status = h("");
  const input = h("textarea.cursor", {
    ariaLabel: "Terminal",
    spellcheck: false,
    autocapitalize: "off",
  });
  const { view, measure, show, scrollToEnd } = terminalScreen(input);
  let [shell, modes, size, unsent, isSending] = [undefined, {}, "", "", false];

  /** One request at a time, so that keys and sizes keep their order. */
  async function send(text = "") {
    unsent += text;
    if (isSending) return;
    isSending = true;
    try {
      while (shell && !signal.aborted && (unsent || size !== JSON.stringify(measure()))) {
        const [body, pty] = [unsent, measure()];
        unsent = "";
        if (size !== JSON.stringify(pty)) await post(`${commands}/${shell}/resize`, pty);
        size = JSON.stringify(pty);
        if (body) await request("POST", `${commands}/${shell}/stdin`, { body });
        dismiss();
      }
    } catch (error) {
      if (shell && !signal.aborted) tellFailure({ message: `input was lost: ${error.message}` });
    }
    isSending = false;
  }

  /** The shell that this tab had, if it still runs, or else a new one. */
  async function find() {
    const known = await get(commands, { signal });
    const old = known.find((one) => one.id === sessionStorage.getItem(remembered));
    if (old && !old.exit) return old.id;
    const started = await post(commands, {
      argv: ["sh", "-c", SHELL],
      pty: measure(),
      stdin: true,
    });
    sessionStorage.setItem(remembered, started.id);
    return started.id;
  }

  async function attach() {
    shell ??= await find();
    const options = { query: { attach: true }, live: true, signal };
    for await (const batch of lines(`${commands}/${shell}/screen`, options)) {
      fill(status);
      for (const { screen } of batch.filter((line) => line.screen)) {
        show((modes = screen));
        send(screen.answers);
      }
    }
  }

  function end(reason, label) {
    shell = undefined;
    dismiss();
    fill(
      status,
      h(
        ".more",
        reason,
        button(label, () => void start()),
      ),
    );
  }

  async function start() {
    [size, unsent] = ["", ""];
    fill(status);
    input.focus({ preventScroll: true });
    for (; !signal.aborted; await pause(2000, signal)) {
      try {
        await attach();
        return end(hint("The shell has ended."), "New shell");
      } catch (error) {
        if (!PASSING.includes(error.code) || (shell && error.code !== "unavailable"))
          return end(problem(error), shell ? "New shell" : "Try again");
        fill(status, problem(error));
      }
    }
  }

  onKeys(
    view,
    input,
    () => modes,
    (text) => {
      scrollToEnd();
      // In a small window, the page itself may hide the last rows.
      view.scrollIntoView({ block: "nearest" });
      send(text);
    },
  );

  let timer;
  const sizes = new ResizeObserver(() => {
    scrollToEnd();
    // The first call comes once it is on the page. A window that is dragged makes many.
    if (!timer) start();
    clearTimeout(timer);
    timer = setTimeout(send, 100);
  });
  sizes.observe(view, { box: "border-box" });
  signal.addEventListener("abort", () => sizes.disconnect());
  return [status, view];
}
