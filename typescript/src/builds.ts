/** Builds from a local folder. */

import { isUtf8 } from "node:buffer";
import { existsSync } from "node:fs";
import { readFile, readdir, stat } from "node:fs/promises";
import { join, resolve } from "node:path";

import type { OnText } from "./commands/result.js";
import { InvalidArgument, LimitExceeded, NotFound } from "./errors.js";
import { locally } from "./failures.js";
import { sendArchive } from "./files/archives.js";
import { localPath } from "./files/local.js";
import { combined, newReport, transferReport } from "./files/types.js";
import { dockerIgnoring } from "./folders/exclude.js";
import { pack } from "./folders/pack.js";
import { Call } from "./http/call.js";
import type { Client } from "./http/client.js";
import { type Reply, refusal } from "./http/reply.js";
import { post } from "./http/request.js";
import { type NetworkRules, networkRequest } from "./network.js";
import { type CallOptions, type Size, known, mapValues, parseSize } from "./options.js";
import type { Wire } from "./wire.js";

const USUAL_NAMES = ["Dockerfile", "dockerfile", "Containerfile"];
const MAX_DOCKERFILE_BYTES = 4 << 20;

export interface BuildOptions extends CallOptions {
  /** A path, looked for in the folder first, or else text of several lines. */
  dockerfile?: string | URL;
  /** Values for `ARG`. */
  args?: Record<string, string>;
  /** The stage to build. The default is the last. */
  target?: string;
  /** For `RUN --mount=type=secret`, by id. */
  secrets?: Record<string, string>;
  noCache?: boolean;
  /** This and the limits hold for the build alone. */
  network?: NetworkRules | boolean;
  memory?: Size;
  cpus?: number;
  processes?: number;
  disk?: Size;
  /** Gets the log as it comes. */
  onOutput?: OnText;
}

/** Takes UTF-8 and UTF-16, and any bytes in a comment. */
function readText(path: string): Promise<string> {
  return locally(path, async () => {
    if ((await stat(path)).size > MAX_DOCKERFILE_BYTES) {
      throw new LimitExceeded(
        `${path} is larger than the limit of ${MAX_DOCKERFILE_BYTES >> 20} MiB`,
      );
    }
    const bytes = await readFile(path);
    const encoding = { fffe: "utf-16le", feff: "utf-16be" }[bytes.toString("hex", 0, 2)];
    const text = new TextDecoder(encoding).decode(bytes);
    if (!encoding && !isUtf8(bytes) && /^[ \t]*(?![ \t#]).*\uFFFD/m.test(text)) {
      throw new InvalidArgument(`${path} is not Unicode text; save it as UTF-8`);
    }
    return text;
  });
}

/** Gives the text of the Dockerfile, and that of the `.dockerignore` that goes with it. */
async function readRecipe(
  folder: string,
  given: string | URL | undefined,
): Promise<[string, string]> {
  const isText = typeof given === "string" && given.includes("\n");
  const named = given == null || isText ? undefined : localPath(given);
  const places = named
    ? [resolve(folder, named), named]
    : USUAL_NAMES.map((name) => join(folder, name));
  const path = isText ? undefined : (places.find(existsSync) ?? named);
  if (!isText && !path) throw new NotFound(`${folder} has no Dockerfile; add one, or name it`);
  const rules = [...(path ? [`${path}.dockerignore`] : []), join(folder, ".dockerignore")].find(
    existsSync,
  );
  return [path ? await readText(path) : (given as string), rules ? await readText(rules) : ""];
}

function logText(event: Wire["BuildEvent"]): string | undefined {
  if (event.kind === "step") return `[${event.number}/${event.steps}] ${event.text}\n`;
  if (event.kind === "cached") return "cached\n";
  return event.kind === "output" ? event.text : undefined;
}

export async function build(
  client: Client,
  contextFolder: string | URL,
  name: string,
  options: BuildOptions,
): Promise<Wire["ImageInfo"]> {
  known(
    options,
    "dockerfile",
    "args",
    "target",
    "secrets",
    "noCache",
    "network",
    "memory",
    "cpus",
    "processes",
    "disk",
    "onOutput",
  );
  const { target, network, cpus, processes, onOutput } = options;
  const [call, folder] = [Call.of(options), localPath(contextFolder)];
  const settings: Wire["BuildImage"] = {
    ...{ name, target },
    args: mapValues("args", options.args),
    secrets: mapValues("secrets", options.secrets),
    no_cache: options.noCache,
    network: network == null ? undefined : networkRequest(network),
    limits: { memory: parseSize(options.memory), cpus, processes, disk: parseSize(options.disk) },
  };
  await locally(folder, () => readdir(folder));
  const [dockerfile, ignore] = await readRecipe(folder, options.dockerfile);

  const excludes = dockerIgnoring(ignore);
  let packed = newReport();
  async function* pieces() {
    // The list of what was removed since an earlier send.
    yield Buffer.from("{}\n");
    yield* pack(folder, excludes, (packed = newReport()));
  }
  const sent = await locally(folder, () =>
    sendArchive<Wire["SentFolder"]>(
      client,
      call,
      { method: "PUT", route: "/folders" },
      { pieces, repeatable: true },
    ),
  );
  for (const { path, reason } of combined(packed, transferReport(sent.report)).skipped) {
    if (reason !== "excluded")
      await call.race(onOutput?.(`left out of the context: ${path}: ${reason}\n`));
  }

  const request = post("/images/build", {
    ...settings,
    dockerfile,
    ignore,
    context: sent.snapshot,
  });
  const read = async (reply: Reply) => {
    let image;
    for await (const event of reply.lines<Wire["BuildEvent"]>()) {
      if (event.kind === "failed") throw refusal(event.error);
      if (event.kind === "done" && (image = event.image)) break;
      const text = logText(event);
      if (text) await call.race(onOutput?.(text));
    }
    await reply.finish();
    return image;
  };
  return (await client.operate(call, request, read))!;
}
