/** Code that keeps its state between calls. */

import { type CaptureOptions, addChanges, outputRoom, untracked } from "./commands/result.js";
import { Cancelled, Timeout, Unavailable } from "./errors.js";
import type { Bytes } from "./files/content.js";
import { Call } from "./http/call.js";
import type { Client } from "./http/client.js";
import { type Reply, refusal } from "./http/reply.js";
import { type Request, post, segment } from "./http/request.js";
import { type CallOptions, type Leading, gather, known, mapValues } from "./options.js";
import { type Path, fromWire, optionalToWire } from "./paths.js";
import type { Tracked } from "./results.js";
import type { Wire } from "./wire.js";

/** One value, in each of the forms that the kernel gave. The others are null. */
export interface CodeResult {
  /** It is the value of the last expression, and not something that was displayed. */
  isMainResult: boolean;
  text: string | null;
  html: string | null;
  markdown: string | null;
  svg: string | null;
  png: Bytes | null;
  jpeg: Bytes | null;
  pdf: Bytes | null;
  latex: string | null;
  javascript: string | null;
  json: unknown;
  /** A DataFrame's columns. */
  data: Record<string, unknown[]> | null;
  /** A Matplotlib figure's type, title, axes and points. */
  chart: Record<string, unknown> | null;
  /** Any other forms, by media type. */
  extra: Record<string, unknown>;
}

/** What the code threw. */
export interface CodeError {
  name: string;
  value: string;
  traceback: string;
}

export interface Execution extends Tracked {
  /** The same as `step`. */
  id: string;
  /** The value of the last expression, as the language prints it. */
  text: string | null;
  stdout: string;
  stderr: string;
  error: CodeError | null;
  /** What it displayed, and then the value of its last expression. */
  results: CodeResult[];
  /** The kernel's number for this run, from 1. */
  count: number | null;
  /** How many characters of output and results were past `maxOutput`. */
  dropped: number;
}

/** One kernel, with variables of its own. */
export interface CodeContext {
  id: string;
  language: string;
  cwd: string;
  user: string;
}

export interface CodeOptions extends CallOptions, CaptureOptions {
  /** The default is "python". */
  language?: string;
  /** Seconds after which the code is interrupted. Its variables stay. */
  timeout?: number | null;
  /** In place of the language's default context. */
  context?: CodeContext | string;
  /** For this run alone. */
  env?: Record<string, string>;
  track?: boolean;
  onResult?: (result: CodeResult) => unknown;
}

export interface ContextOptions extends CallOptions {
  /** The default is "python". */
  language?: string;
  cwd?: Path;
  user?: string;
}

type AnyContext = CodeContext | string;
type OnContext = CallOptions & { context?: AnyContext };

const contextId = (context: AnyContext) => (typeof context === "string" ? context : context.id);

function codeResult(reply: Wire["CodeResult"]): CodeResult {
  const { text = null, html = null, markdown = null, svg = null, latex = null } = reply;
  const { javascript = null, json = null, chart = null, extra } = reply;
  const bytes = (base64?: string | null) => (base64 == null ? null : Buffer.from(base64, "base64"));
  return {
    isMainResult: reply.is_main_result ?? false,
    ...{ text, html, markdown, svg, latex, javascript, json, chart },
    ...{ png: bytes(reply.png), jpeg: bytes(reply.jpeg), pdf: bytes(reply.pdf) },
    data: (reply.data ?? null) as CodeResult["data"],
    extra: extra ?? {},
  };
}

/** Turns a run's events into its `Execution`. */
class Gatherer {
  readonly execution: Execution = {
    ...{ id: "", text: null, stdout: "", stderr: "", error: null, results: [], count: null },
    ...{ dropped: 0, ...untracked("") },
  };
  readonly #room;

  constructor(
    private readonly call: Call,
    private readonly options: CodeOptions,
  ) {
    const room = outputRoom(options);
    this.#room = { stdout: room, stderr: room, results: room };
  }

  async add(event: Wire["CodeEvent"]): Promise<void> {
    const { call, options, execution } = this;
    if ("exception" in event) execution.error = event.exception;
    if ("stdout" in event) await call.race(this.#print("stdout", event.stdout, options.onStdout));
    if ("stderr" in event) await call.race(this.#print("stderr", event.stderr, options.onStderr));
    if (!("result" in event)) return;
    const [result, size] = [codeResult(event.result), JSON.stringify(event).length];
    if (size > this.#room.results) {
      execution.dropped += size;
    } else {
      this.#room.results -= size;
      execution.results.push(result);
      if (result.isMainResult) execution.text = result.text;
    }
    await call.race(options.onResult?.(result));
  }

  #print(kind: "stdout" | "stderr", text: string, onText?: (text: string) => unknown): unknown {
    // Half of a character is not kept.
    const kept = text.slice(0, this.#room[kind]).replace(/\p{Surrogate}$/u, "");
    this.execution[kind] += kept;
    this.execution.dropped += text.length - kept.length;
    this.#room[kind] = Math.max(this.#room[kind] - text.length, 0);
    return onText?.(text);
  }
}

export async function runCode(
  client: Client,
  root: string,
  code: string,
  options: CodeOptions,
): Promise<Execution> {
  known(
    options,
    "language",
    "timeout",
    "context",
    "env",
    "track",
    "onStdout",
    "onStderr",
    "onResult",
    "maxOutput",
  );
  if (typeof code !== "string")
    throw new TypeError(`expected the code as a string, not ${typeof code}`);
  const { language, timeout, context, env, track } = options;
  const request = post<Wire["RunCode"]>(`${root}/code`, {
    ...{ code, language, timeout, track },
    context: context == null ? undefined : contextId(context),
    env: mapValues("env", env),
  });
  const failing = new AbortController();
  const call = Call.of(options, failing.signal);
  const gatherer = new Gatherer(call, options);
  let outcome: Wire["CodeOutcome"] | undefined;
  const read = async (reply: Reply) => {
    for await (const event of reply.lines<Wire["CodeEvent"]>({ holdsUsersJson: true })) {
      if ("error" in event) throw refusal(event.error);
      if ("finished" in event && (outcome = event.finished)) break;
      await gatherer.add(event).catch((error: unknown) => failing.abort(error));
      call.check();
    }
    await reply.finish();
  };
  await client.operate(call, request, read).catch((error: unknown) => {
    // The server says that the code had begun, which is no news to a caller who stopped it.
    if (error instanceof Cancelled) call.check();
    throw error;
  });
  if (!outcome) {
    call.check();
    const lost = new Unavailable("the code ran to its end, but the end of its output was lost");
    throw Object.assign(lost, { partial: true });
  }
  const { command, count = null } = outcome;
  const execution = Object.assign(gatherer.execution, { id: command.id, step: command.id, count });
  await addChanges(client, call, execution, () => command);
  if (!command.exit?.timed_out) return execution;
  const more = execution.error?.name === "KernelDied" ? `; ${execution.error.value}` : "";
  throw Object.assign(new Timeout(`the code was interrupted at its timeout${more}`), { execution });
}

/** A sandbox's kernels. A language's default context has that language as its id. */
export class Contexts {
  readonly #client: Client;
  readonly #route: string;

  /** @internal */
  constructor(client: Client, root: string) {
    [this.#client, this.#route] = [client, `${root}/contexts`];
  }

  /** Starts another kernel, for `runCode`'s `context`. */
  async create(...args: Leading<string, ContextOptions>): Promise<CodeContext> {
    const options = gather<ContextOptions>(args, ["language"]);
    const { language, cwd, user } = known(options, "language", "cwd", "user");
    const request = post<Wire["CreateContext"]>(this.#route, {
      language,
      user,
      cwd: optionalToWire(cwd),
    });
    const reply = await this.#client.operate<Wire["CodeContext"]>(Call.of(options), request);
    return { ...reply, cwd: fromWire(reply.cwd) };
  }

  /** Oldest first. A default context is there from its first run. */
  async list(options: CallOptions = {}): Promise<CodeContext[]> {
    const replies = await this.#client.fetch<Wire["CodeContext"][]>(
      Call.of(known(options)),
      this.#route,
    );
    return replies.map((reply) => ({ ...reply, cwd: fromWire(reply.cwd) }));
  }

  async #on(args: unknown[], method: Request["method"], action: string): Promise<void> {
    const options = known(gather<OnContext>(args, ["context"]), "context");
    const route = `${this.#route}/${segment(contextId(options.context ?? "python"))}${action}`;
    await this.#client.operate(Call.of(options), { method, route });
  }

  /** Interrupts the code that runs in it, if any does, and waits until that has stopped. */
  interrupt(...args: Leading<AnyContext, OnContext>): Promise<void> {
    return this.#on(args, "POST", "/interrupt");
  }

  /** Ends its kernel, so that its next run starts with no variables. */
  restart(...args: Leading<AnyContext, OnContext>): Promise<void> {
    return this.#on(args, "POST", "/restart");
  }

  /** Ends its kernel, and removes it. */
  async remove(context: AnyContext, options: CallOptions = {}): Promise<void> {
    await this.#on([contextId(context), options], "DELETE", "");
  }
}
