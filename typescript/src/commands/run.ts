/** Starting commands. If the call is stopped, the command and all its children are gone first. */

import { InvalidArgument } from "../errors.js";
import { type Content, Source, withContent } from "../files/content.js";
import { Call } from "../http/call.js";
import type { Client } from "../http/client.js";
import type { Reply } from "../http/reply.js";
import { post } from "../http/request.js";
import { type CallOptions, known, mapValues } from "../options.js";
import { type Path, optionalToWire, toWire } from "../paths.js";
import type { CommandResult } from "../results.js";
import type { Wire } from "../wire.js";
import { Command } from "./command.js";
import { follow, readStart } from "./frames.js";
import { type CaptureOptions, Collector } from "./result.js";

/** Text for bash, or a program and its arguments, which no shell sees. */
export type CommandLine = string | Uint8Array | readonly Path[];

/** What `run` and `start` both take. */
export interface CommandOptions extends CallOptions {
  cwd?: Path;
  /** Added to the sandbox's environment. */
  env?: Record<string, string>;
  user?: string;
  /** Seconds after which the command and all its children are killed. */
  timeout?: number | null;
  /** Run on a terminal: 80 by 24, or of these columns and rows. All output is then stdout. */
  pty?: boolean | readonly [columns: number, rows: number];
  /** Take a snapshot before and after, and give the changes. A tracked sandbox always does. */
  track?: boolean;
}

export interface RunOptions extends CommandOptions, CaptureOptions {
  /** Anything that `files.write` takes. */
  stdin?: Content;
}

export interface StartOptions extends CommandOptions {
  /** Keep its input open, for `send`. */
  stdin?: boolean;
}

const SHARED = ["cwd", "env", "user", "timeout", "pty", "track", "stdin"] as const;

function startRequest(
  line: CommandLine,
  options: CommandOptions,
  stdin: boolean,
): Wire["StartCommand"] {
  const { cwd, env, user, timeout, pty, track } = options;
  const [columns, rows] = pty === true || !pty ? [80, 24] : pty;
  return {
    ...(Array.isArray(line) ? { argv: line.map(toWire) } : { script: toWire(line as Path) }),
    ...{ user, timeout, track, stdin },
    cwd: optionalToWire(cwd),
    env: mapValues("env", env),
    pty: pty ? { columns, rows } : undefined,
  };
}

export async function start(
  client: Client,
  root: string,
  line: CommandLine,
  options: StartOptions,
) {
  const call = Call.of(known(options, ...SHARED));
  const request = post(
    `${root}/commands`,
    startRequest(line, options, options.stdin || !!options.pty),
  );
  const command = new Command(client, root, await client.operate(call, request), options.track);
  if (options.signal?.aborted) await command.killBecause(call, options.signal.reason);
  return command;
}

/** Sends all of `input`, unless the command stops listening first. */
async function feed(
  command: Command,
  input: Uint8Array | Source,
  over: AbortSignal,
): Promise<void> {
  // A command may take any time to read its input.
  const call = new Call({ signal: over, timeout: null });
  const isListening = (data: Uint8Array, close: boolean) =>
    command.putStdin(call, data, close).then(
      () => true,
      (error: unknown) => {
        if (!(error instanceof InvalidArgument)) throw error;
      },
    );
  if (input instanceof Source) {
    for await (const piece of input.pieces(call)) if (!(await isListening(piece, false))) return;
  }
  await isListening(input instanceof Source ? new Uint8Array() : input, true);
}

export async function run(
  client: Client,
  root: string,
  line: CommandLine,
  options: RunOptions,
): Promise<CommandResult> {
  const { stdin } = known(options, ...SHARED, "onStdout", "onStderr", "maxOutput");
  const collector = new Collector(options);
  const request = post(`${root}/commands/run`, startRequest(line, options, stdin != null));
  const runWith = async (input?: Uint8Array | Source) => {
    // Ends the feeding once the output has ended, and the output if the feeding fails.
    const over = new AbortController();
    const call = Call.of(options, over.signal);
    let open: Reply | undefined;
    const info = await client.operate(call, request, async (reply) => {
      const started = await readStart(reply);
      open = reply;
      return started;
    });
    const command = new Command(client, root, info, options.track);
    const feeding =
      input && feed(command, input, over.signal).catch((error: unknown) => over.abort(error));
    const ended = await collector
      .collect(call, info.id, follow(client, call, command.route, 0, open))
      .catch((cause: unknown) => command.killBecause(call, cause))
      .finally(() => feeding && (over.abort(), feeding));
    return command.finish(Call.of(options), ...ended);
  };
  return stdin == null ? runWith() : withContent(stdin, {}, runWith);
}
