/** Programs that a sandbox keeps running. */

import { InvalidArgument } from "./errors.js";
import { type LeadingTwo, gather, mapValues, only } from "./options.js";
import { type Path, fromWire, optionalToWire } from "./paths.js";
import type { Wire } from "./wire.js";

export type ServiceState = Wire["ServiceState"];

export interface ServiceOptions {
  /** Text for bash, or a program and its arguments. The default is the image's own command. */
  command?: string | readonly string[];
  /** A command that exits with 0, or a port that accepts connections, once it is ready. */
  ready?: string | number;
  /** How many seconds it may take to get ready. The default is 60. */
  readyTimeout?: number;
  user?: string;
  cwd?: Path;
  env?: Record<string, string>;
}

const FIELDS = ["command", "ready", "readyTimeout", "user", "cwd", "env"];

/** A program that starts with its sandbox, and again whenever it has ended. */
export class Service implements ServiceOptions {
  declare readonly command?: string | readonly string[];
  declare readonly ready?: string | number;
  declare readonly readyTimeout?: number;
  declare readonly user?: string;
  declare readonly cwd?: Path;
  declare readonly env?: Record<string, string>;

  constructor(...args: LeadingTwo<string | readonly string[], string | number, ServiceOptions>) {
    Object.assign(this, only(gather<ServiceOptions>(args, ["command", "ready"]), FIELDS));
  }
}

export function serviceRequest(given: ServiceOptions | string): Wire["Service"] {
  const service = typeof given === "string" ? { command: given } : only(given, FIELDS);
  const { command, ready, readyTimeout, user, cwd, env } = service;
  if (command?.length === 0) throw new InvalidArgument("a service's command is empty");
  return {
    ...(typeof command === "string" ? { command } : { argv: [...(command ?? [])] }),
    ready: typeof ready === "string" && /^\s*\d+\s*$/.test(ready) ? Number(ready) : ready,
    ready_timeout: readyTimeout,
    user,
    cwd: optionalToWire(cwd),
    env: mapValues("env", env),
  };
}

export function service(reply: Wire["Service"]): Service {
  return new Service({
    command: reply.command ?? (reply.argv?.length ? reply.argv : undefined),
    ready: reply.ready ?? undefined,
    readyTimeout: reply.ready_timeout ?? undefined,
    user: reply.user ?? undefined,
    cwd: reply.cwd ? fromWire(reply.cwd) : undefined,
    env: reply.env,
  });
}

export interface ServiceInfo {
  name: string;
  command: string;
  state: ServiceState;
  /** Of its first process, as seen inside the sandbox. */
  pid: number | null;
  started: Date | null;
  /** How often it was started again since the sandbox last started. */
  restarts: number;
  /** How it last ended. */
  exitCode: number | null;
  /** Why it has not got ready. */
  error: string | null;
  /** The last 64 KiB of its standard output and error together. */
  output: string;
}

export function serviceInfos(replies: Wire["ServiceInfo"][]): Record<string, ServiceInfo> {
  const infos = replies.map((reply): [string, ServiceInfo] => {
    const { name, command, state, pid = null, restarts, error = null, output } = reply;
    const started = reply.started_at_ms ? new Date(reply.started_at_ms) : null;
    const exitCode = reply.exit?.code ?? null;
    return [name, { name, command, state, pid, started, restarts, exitCode, error, output }];
  });
  return Object.fromEntries(infos);
}
