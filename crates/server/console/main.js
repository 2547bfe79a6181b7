// Signing in, and choosing the page.

import { get, key } from "./api.js";
import { diskPage } from "./disk.js";
import { dismiss, field, fill, h, hint, problem } from "./dom.js";
import { sandboxPage } from "./sandbox.js";
import { sandboxesPage } from "./sandboxes.js";

const signOut = document.querySelector("#sign-out");
let page = new AbortController();

function signInPage() {
  const error = h("");
  const input = { name: "key", type: "password", required: true, autofocus: true };
  const form = h(
    "form.card.sign-in",
    h("h1", "Sign in"),
    field("API key", input),
    error,
    h("button.primary", "Sign in"),
    hint(["The key stays in this tab. ", h("code", "sandbank ui"), " signs you in by itself."]),
  );
  form.oninput = () => fill(error);
  form.onsubmit = async (event) => {
    event.preventDefault();
    const token = form.elements.key.value.trim();
    const refusal = { message: "the server does not accept this key" };
    try {
      if (!/^[!-~]+$/.test(token)) throw refusal;
      await get("volumes", { token });
      key.set(token);
      render();
    } catch (failure) {
      fill(error, problem(failure.code === "unauthorized" ? refusal : failure));
    }
  };
  return form;
}

function render() {
  const given = new URLSearchParams(location.hash.slice(1)).get("key");
  if (given) {
    // Any site can link here with a key of its own.
    const question = "This link signs you in with another key. Do you trust it?";
    const isExpected = key.get() ? key.get() === given : !document.referrer;
    if (isExpected || confirm(question)) key.set(given);
    history.replaceState(null, "", "#/");
  }
  page.abort();
  dismiss();
  page = new AbortController();
  document.title = "Sandbank";
  signOut.hidden = !key.get();
  const [path, query] = location.hash.slice(2).split("?");
  const [id, tab] = path.split("/");
  const main = document.querySelector("main");
  if (!key.get()) fill(main, signInPage());
  else if (!id && query === "disk") fill(main, diskPage(page.signal));
  else if (!id) fill(main, sandboxesPage(page.signal));
  else fill(main, sandboxPage(id, tab, new URLSearchParams(query), page.signal));
}

signOut.onclick = key.clear;
addEventListener("signedout", render);
addEventListener("hashchange", render);
// A file that misses the browser's drop zone must not replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());
render();
