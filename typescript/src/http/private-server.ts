/**
 * The server that a client starts for itself when it is given no URL.
 *
 * Any number of clients may start it at once: the data folder's lock lets one server through, and
 * the other clients connect to that one.
 */

import { mkdir, open, readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { basename, dirname, isAbsolute, join, resolve } from "node:path";

import { Unavailable } from "../errors.js";
import { locally, messageOf } from "../failures.js";
import { type Call, kindOf } from "./call.js";
import { Connection } from "./connection.js";

const START_LIMIT_MS = 30_000;
const EXIT_DATA_DIR_IN_USE = 75;
const LOG_TAIL_BYTES = 2000;
const MAX_ADDRESS_BYTES = 100;

/** The value of an environment variable. An empty one counts as unset. */
export function variable(name: string): string | undefined {
  return process.env[name]?.trim() || undefined;
}

export async function connectUnix(call: Call, path: string): Promise<Connection> {
  if (Buffer.byteLength(path) <= MAX_ADDRESS_BYTES || process.platform !== "linux") {
    return Connection.plain(call, { path });
  }
  // A path that no address holds goes through its folder's descriptor.
  const folder = await open(dirname(path)).catch(() => undefined);
  try {
    const top = `/proc/self/fd/${folder?.fd ?? "none"}`;
    return await Connection.plain(call, { path: join(top, basename(path)) });
  } finally {
    await folder?.close();
  }
}

function defaultDataDir(): string {
  const xdg = variable("XDG_DATA_HOME");
  return join(xdg && isAbsolute(xdg) ? xdg : join(homedir(), ".local/share"), "sandbank");
}

export class PrivateServer {
  readonly #dataDir = resolve(variable("SANDBANK_DATA_DIR") ?? defaultDataDir());
  readonly #program = variable("SANDBANK_PROGRAM") ?? "sandbank";
  readonly socket = join(this.#dataDir, "sandbank.sock");
  #starting: Promise<void> | undefined;

  /** Connects, starting the server if need be. Gives its key too, which a restart may change. */
  async connect(call: Call): Promise<[Connection, string]> {
    const keyFile = join(this.#dataDir, "api-key");
    for (const began = performance.now(); ;) {
      let connection;
      try {
        connection = await connectUnix(call, this.socket);
        return [connection, await locally(keyFile, () => readFile(keyFile, "utf8"))];
      } catch (fault) {
        connection?.close();
        if (kindOf(fault) !== "unreachable" || performance.now() - began > START_LIMIT_MS) {
          throw fault;
        }
      }
      this.#starting ??= this.#start().finally(() => (this.#starting = undefined));
      await call.race(this.#starting, call.timeout);
    }
  }

  /** Returns once a server is ready, or another one turns out to hold the folder. */
  async #start(): Promise<void> {
    const { spawn } = await import("node:child_process");
    const logFile = join(this.#dataDir, "server.log");
    const log = await locally(`${this.#dataDir} (set SANDBANK_DATA_DIR to another)`, async () => {
      await mkdir(this.#dataDir, { recursive: true, mode: 0o700 });
      return open(logFile, "a+", 0o600);
    });
    try {
      const logStart = (await log.stat()).size;
      // The server starts in `/`; only a bare name is left for PATH to resolve.
      const program =
        basename(this.#program) === this.#program ? this.#program : resolve(this.#program);
      const server = spawn(program, ["serve", "--private", "--data-dir", this.#dataDir], {
        cwd: "/",
        env: { ...process.env, SANDBANK_API_KEY: undefined },
        stdio: ["ignore", "pipe", log.fd],
        detached: true,
      });
      const outcome = await new Promise<Error | number | string>((settle) => {
        server.on("error", settle).on("exit", (status, signal) => settle(status ?? signal!));
        server.stdout?.on("data", (data: Buffer) => data.includes("\n") && settle("ready"));
      });
      server.stdout?.destroy();
      server.unref();
      if (outcome === "ready") return;
      if (outcome === 0 || outcome === EXIT_DATA_DIR_IN_USE) {
        return await new Promise((wake) => setTimeout(wake, 25));
      }
      if (outcome instanceof Error) {
        throw new Unavailable(
          `cannot start ${program}: ${messageOf(outcome)}; install the sandbank command, or set ` +
            "SANDBANK_URL to a server, or SANDBANK_PROGRAM to the command",
        );
      }
      const position = Math.max(logStart, (await log.stat()).size - LOG_TAIL_BYTES);
      const { buffer, bytesRead } = await log.read({ position });
      throw new Unavailable(
        `the local server did not start (status ${outcome}): ` +
          `${buffer.toString("utf8", 0, bytesRead).trim()}\nSee ${logFile}, or run \`sandbank doctor\``,
      );
    } finally {
      await log.close();
    }
  }
}
