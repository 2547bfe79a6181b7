// A shell. The server emulates the terminal, so this only paints text and sends keys.

import { get, lines, pause, post, request, route } from "./api.js";
import { button, fill, h, hint, problem } from "./dom.js";
import { sequence } from "./keyboard.js";

const KEPT_ROWS = 5000;
const SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l";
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

function paint(spans) {
  const span = ({ text, width, foreground, background, styles = [] }) => {
    const element = h(["span", ...styles].join("."), text);
    const [ink, paper] = [colour(foreground), colour(background)];
    const swapped = { color: paper ?? "var(--screen)", background: ink ?? "var(--screen-ink)" };
    Object.assign(
      element.style,
      { width: `${width}ch` },
      styles.includes("inverse") ? swapped : { color: ink, background: paper },
    );
    return element;
  };
  return h(".terminal-row", spans.map(span));
}

export function terminalTab(id, signal) {
  const [commands, remembered] = [route("sandboxes", id, "commands"), `sandbank-shell-${id}`];
  const [past, screen, status, probe] = [h(""), h(""), h(""), h("span.probe", "0".repeat(100))];
  const input = h("textarea.cursor", {
    ariaLabel: "Terminal",
    spellcheck: false,
    autocapitalize: "off",
  });
  const view = h(".terminal", probe, past, h(".screen", screen, input));
  let [shell, modes, unsent, isSending, attached] = [
    undefined,
    {},
    "",
    false,
    new AbortController(),
  ];

  function measure() {
    const cell = probe.getBoundingClientRect();
    const fit = (room, each) => Math.max(2, Math.min(1000, Math.floor((room - 24) / each)));
    return {
      columns: fit(view.clientWidth, cell.width / 100),
      rows: fit(view.clientHeight, cell.height),
    };
  }

  function show(next) {
    const isAtEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - 30;
    modes = next;
    past.append(...next.scrolled.map(paint));
    for (let extra = past.children.length - KEPT_ROWS; extra > 0; extra--) past.firstChild.remove();
    fill(screen, next.rows.map(paint));
    input.classList.toggle("unseen", !next.cursor);
    if (next.cursor)
      input.style.translate = `${next.cursor[0]}ch calc(${next.cursor[1]} * var(--line))`;
    if (isAtEnd) view.scrollTop = view.scrollHeight;
  }

  /** One request at a time, so that keys keep their order. */
  async function send(text) {
    unsent += text;
    if (isSending || !shell) return;
    for (isSending = true; unsent;) {
      const body = unsent;
      unsent = "";
      await request("POST", `${commands}/${shell}/stdin`, { body }).catch((error) =>
        fill(status, problem(error)),
      );
    }
    isSending = false;
  }

  /** The shell that this tab had, if it still runs, or else a new one. */
  async function find(pty) {
    const old = (await get(commands, { signal })).find(
      (one) => one.id === sessionStorage.getItem(remembered),
    );
    if (old && !old.exit) return post(`${commands}/${old.id}/resize`, pty).then(() => old.id);
    const started = await post(commands, { argv: ["sh", "-c", SHELL], pty, stdin: true });
    sessionStorage.setItem(remembered, started.id);
    return started.id;
  }

  let finding = Promise.resolve();
  async function attach() {
    attached.abort();
    attached = new AbortController();
    const [own, query] = [AbortSignal.any([signal, attached.signal]), measure()];
    try {
      // A window that is being dragged changes its size many times.
      if (shell) await pause(150, own);
      own.throwIfAborted();
      shell = await (finding = finding.catch(() => {}).then(() => find(query)));
      fill(status);
      fill(past);
      send("");
      for await (const batch of lines(`${commands}/${shell}/screen`, { query, signal: own })) {
        for (const line of batch) if (line.screen) show(line.screen);
      }
      fill(status, h(".more", hint("The shell has ended."), button("New shell", attach)));
    } catch (error) {
      if (!own.aborted) fill(status, h(".more", problem(error), button("Try again", attach)));
    }
  }

  input.onkeydown = (event) => {
    const text = sequence(event, modes.application_keys);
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
  input.onpaste = (event) => {
    event.preventDefault();
    const text = event.clipboardData.getData("text").replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
    send(modes.bracketed_paste ? `\x1b[200~${text}\x1b[201~` : text);
  };
  view.onclick = () => getSelection().isCollapsed && input.focus({ preventScroll: true });

  const sizes = new ResizeObserver(() => {
    if (!shell) input.focus({ preventScroll: true });
    attach();
  });
  sizes.observe(view, { box: "border-box" });
  signal.addEventListener("abort", () => sizes.disconnect());
  return [status, view];
}
