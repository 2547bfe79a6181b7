// Stops a running step.

import { get, post, route } from "./api.js";
import { choose } from "./dialog.js";
import { h } from "./dom.js";
import { shown } from "./format.js";

/** A step does not name its context, so the user picks one if its language has several. */
async function contextOf(sandbox, { language }) {
  const all = (await get(`${sandbox}/contexts`)).filter((one) => one.language === language);
  if (all.length < 2) return all[0]?.id;
  const options = all.map(({ id, cwd }) => [id, id, shown(cwd)]);
  return choose("Which context?", h("p", "Whatever code runs there is interrupted."), options);
}

/** A command is killed with its children. Code is interrupted, so its kernel keeps its state. */
export async function stop(id, { command }) {
  const sandbox = route("sandboxes", id);
  if (!command.language) return post(`${sandbox}/commands/${command.id}/signal`);
  const context = await contextOf(sandbox, command);
  // By now, the next run may have the context.
  const { running } = await get(`${sandbox}/log/${command.id}`, { query: { max_changes: 0 } });
  if (context && running) await post(`${sandbox}/${route("contexts", context)}/interrupt`);
}
