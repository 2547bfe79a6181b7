/** Turns a command's output and exit into its result. */

import { diff } from "../compare.js";
import { Cancelled, InvalidArgument, SandbankError } from "../errors.js";
import { fromReply } from "../failures.js";
import { decoder } from "../files/content.js";
import type { Call } from "../http/call.js";
import type { Client } from "../http/client.js";
import { withHidden } from "../options.js";
import { fromWire } from "../paths.js";
import { type CommandResult, type Tracked, snapshotInfo } from "../results.js";
import type { Wire } from "../wire.js";
import type { Piece } from "./frames.js";

export type OnText = (text: string) => unknown;

export interface CaptureOptions {
  /** Called with text as it arrives. If it gives a promise, the command waits for that. */
  onStdout?: OnText;
  onStderr?: OnText;
  /** How many bytes of each stream the result keeps. The default is 256 MiB, and null keeps all. */
  maxOutput?: number | null;
}

const DEFAULT_MAX_OUTPUT = 256 << 20;

/** Keeps the first `room` bytes of one stream, and shows all of it to a callback. */
class Capture {
  readonly kept: Uint8Array[] = [];
  dropped = 0;
  readonly #decode = decoder({ errors: "replace" });

  constructor(
    private room: number,
    private readonly onText: OnText | undefined,
  ) {}

  async add(call: Call, data: Uint8Array, isLast = false): Promise<void> {
    const fitting = data.subarray(0, Math.min(this.room, data.length));
    if (fitting.length > 0) this.kept.push(fitting);
    this.room -= fitting.length;
    this.dropped += data.length - fitting.length;
    const text = this.onText && this.#decode(data, isLast);
    if (text) await call.race(this.onText(text));
  }
}

export function untracked(step: string): Tracked {
  return { step, changes: null, before: null, after: null, uncovered: [], gap: null };
}

export function outputRoom({ maxOutput = DEFAULT_MAX_OUTPUT }: CaptureOptions): number {
  const room = maxOutput ?? Infinity;
  if (!(room >= 0)) throw new InvalidArgument(`maxOutput must not be negative, but is ${room}`);
  return room;
}

export class Collector {
  readonly #streams;

  constructor(options: CaptureOptions) {
    const [room, { onStdout, onStderr }] = [outputRoom(options), options];
    this.#streams = { stdout: new Capture(room, onStdout), stderr: new Capture(room, onStderr) };
  }

  async collect(
    call: Call,
    id: string,
    pieces: AsyncIterable<Piece>,
  ): Promise<[CommandResult, Wire["Exit"]]> {
    const { stdout, stderr } = this.#streams;
    let exit!: Wire["Exit"];
    for await (const piece of pieces) {
      if ("exit" in piece) exit = piece.exit;
      else if ("dropped" in piece) stdout.dropped += piece.dropped;
      else await this.#streams[piece.kind].add(call, piece.data);
    }
    for (const stream of [stdout, stderr]) await stream.add(call, new Uint8Array(), true);
    const [stdoutBytes, stderrBytes] = [Buffer.concat(stdout.kept), Buffer.concat(stderr.kept)];
    const dropped = stdout.dropped + stderr.dropped;
    const result = {
      exitCode: exit.code,
      stdout: stdoutBytes.toString(),
      stderr: stderrBytes.toString(),
      signal: exit.signal ?? null,
      outOfMemory: exit.out_of_memory,
      interrupted: exit.interrupted ?? false,
      dropped,
      truncated: dropped > 0,
      ...untracked(id),
    };
    return [withHidden(result, { stdoutBytes, stderrBytes }), exit];
  }
}

/**
 * Adds what a tracked command changed, once it has ended. Unless the caller `asked` for that, not
 * learning it is no reason to throw.
 */
export async function addChanges(
  client: Client,
  call: Call,
  result: Tracked,
  describe: () => Wire["CommandInfo"] | Promise<Wire["CommandInfo"]>,
  asked?: boolean,
): Promise<void> {
  try {
    const { tracking, gap } = await describe();
    result.before = tracking ? snapshotInfo(tracking.before) : null;
    result.uncovered = (tracking?.uncovered ?? []).map(fromWire);
    result.gap = gap?.message ?? null;
    if (gap || !tracking) return;
    if (tracking.error) throw fromReply(tracking.error);
    result.after = snapshotInfo(tracking.after!);
    const [from, to] = [tracking.before.id, result.after.id];
    result.changes = from === to ? [] : await diff(client, call, { from, to });
  } catch (cause) {
    const error = call.isAborted
      ? new Cancelled("cancelled before its changes were listed")
      : cause;
    if (!(error instanceof SandbankError)) throw error;
    // The command has run, whatever became of the snapshot.
    if (asked) throw Object.assign(error, { result, partial: true });
    result.gap = error.message;
  }
}
