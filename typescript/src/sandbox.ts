import { type CodeOptions, Contexts, type Execution, runCode } from "./code.js";
import { Command } from "./commands/command.js";
import {
  type CommandLine,
  type RunOptions,
  type StartOptions,
  run,
  start,
} from "./commands/run.js";
import { InvalidArgument, SandbankError, SandboxGone } from "./errors.js";
import { messageOf } from "./failures.js";
import { Files } from "./files/files.js";
import { Call } from "./http/call.js";
import { Client } from "./http/client.js";
import { type Request, post, query, segment } from "./http/request.js";
import { Mount, type MountInfo, mountInfo } from "./mounts.js";
import {
  type NetworkInfo,
  type NetworkRules,
  type PortInfo,
  networkInfo,
  networkRequest,
  portUrl,
} from "./network.js";
import {
  type CallOptions,
  type Leading,
  type LeadingTwo,
  SERVER,
  type ServerOptions,
  gather,
  known,
  mapValues,
  several,
} from "./options.js";
import { type Path, optionalToWire, toWire } from "./paths.js";
import {
  type AnySnapshot,
  type Change,
  type CommandInfo,
  type CommandResult,
  type LogEntry,
  type OnConflict,
  type RestoreReport,
  type Snapshot,
  commandInfo,
  logEntry,
  reference,
  restoreReport,
  snapshotInfo,
} from "./results.js";
import { type ServiceInfo, serviceInfos } from "./services.js";
import {
  type CreateOptions,
  type Metrics,
  type SandboxInfo,
  type UpdateOptions,
  createRequest,
  sample,
  sandboxInfo,
  updateRequest,
} from "./settings.js";
import { type Comparable, type CompareOptions, type PruneReport, Store } from "./store.js";
import { type AnyVolume, type VolumeMount, volumeRequests } from "./volumes.js";
import type { Wire } from "./wire.js";

const STEPS_IN_A_PAGE = 100;

/** A result, a report or an entry of the log, or the id of its step. */
export type Step = { step: string } | { id: string } | string;

export interface SnapshotOptions extends CallOptions {
  /** With one, it keeps the sandbox's variables too, less those that look like credentials. */
  name?: string;
  /** Gitignore rules: `/a` starts at the root, `a/b` at its folder, and `a` matches anywhere. */
  exclude?: Iterable<string>;
  /** Seconds after which it is deleted. */
  retention?: number;
  /** Variables to keep although they look like credentials. */
  keepEnv?: Iterable<string>;
}

export interface RestoreOptions extends CallOptions {
  /** Only these, and what is below them. */
  paths?: Iterable<Path>;
  /** Kill the processes that use what would be replaced. Without this, `Busy` is thrown. */
  stopProcesses?: boolean;
}

export interface MergeOptions extends RestoreOptions {
  /** The default is "fail". Ours is the sandbox as it is now. */
  onConflict?: OnConflict;
}

export interface UndoOptions extends MergeOptions {
  step?: Step;
}

export interface ForkOptions extends CallOptions {
  snapshot?: AnySnapshot;
  name?: string;
  metadata?: Record<string, string>;
  timeout?: number | null;
}

export interface StepsOptions extends CallOptions {
  /** Only the steps that changed this, or something below it. */
  path?: Path;
  /** The most changes to list for each step. */
  maxChanges?: number;
}

export interface LogOptions extends StepsOptions {
  /** Keep only the newest. */
  limit?: number;
  /** Pass over this step and all after it. */
  olderThan?: Step;
}

export interface PortOptions extends CallOptions {
  /** Whether it is reached without its token. The default leaves that as it is. */
  public?: boolean;
}

type DiffOptions = CompareOptions & { other?: Comparable };

function stepId(step: Step | undefined): string | undefined {
  if (step == null || typeof step === "string") return step ?? undefined;
  const id = "step" in step ? step.step : step.id;
  if (typeof id !== "string") throw new TypeError("expected a result, a log entry or a step's id");
  return id;
}

function changeRequest({ paths, stopProcesses, onConflict }: MergeOptions) {
  const chosen = paths == null ? undefined : several("paths", paths).map(toWire);
  return { paths: chosen, stop_processes: stopProcesses, on_conflict: onConflict };
}

/** Get one from `create`, `connect` or `fork`. Leaving its `await using` block deletes it. */
export class Sandbox {
  readonly id: string;
  readonly files: Files;
  /** The kernels behind `runCode`. */
  readonly contexts: Contexts;
  /** The snapshots on its server. */
  readonly store: Store;
  readonly #client: Client;
  readonly #root: string;

  private constructor(client: Client, id: string) {
    [this.id, this.#client, this.#root] = [id, client, `/sandboxes/${segment(id)}`];
    this.files = new Files(client, this.#root);
    this.contexts = new Contexts(client, this.#root);
    this.store = new Store(client as ServerOptions);
  }

  /** If the call is stopped, no sandbox is left behind. */
  static async #make(client: Client, request: Request, options: CallOptions): Promise<Sandbox> {
    const { id, warnings } = await client.operate<Wire["SandboxInfo"]>(Call.of(options), request);
    const sandbox = new Sandbox(client, id);
    if (options.signal?.aborted) {
      const cause: unknown = options.signal.reason;
      await sandbox[Symbol.asyncDispose]().catch((error: unknown) => {
        const message = `${messageOf(cause)}; the sandbox ${id} is left: ${messageOf(error)}`;
        throw Object.assign(new SandbankError(message, { cause }), { partial: true });
      });
      throw cause;
    }
    for (const warning of warnings) process.emitWarning(warning, "SandbankWarning");
    return sandbox;
  }

  /** Makes a sandbox. The first argument may be its image. */
  static async create(...args: Leading<string, CreateOptions>): Promise<Sandbox> {
    const options = gather<CreateOptions>(args, ["image"]);
    const request = post("/sandboxes", await createRequest(options));
    return Sandbox.#make(Client.of(options), request, options);
  }

  /** Finds a sandbox by its id or its name. */
  static async connect(id: string, options: ServerOptions & CallOptions = {}): Promise<Sandbox> {
    const client = Client.of(known(options, ...SERVER));
    const info = await client.fetch<Wire["SandboxInfo"]>(
      Call.of(options),
      `/sandboxes/${segment(id)}`,
    );
    return new Sandbox(client, info.id);
  }

  /** Describes all of the server's sandboxes. */
  static async list(options: ServerOptions & CallOptions = {}): Promise<SandboxInfo[]> {
    const client = Client.of(known(options, ...SERVER));
    return (await client.fetch<Wire["SandboxInfo"][]>(Call.of(options), "/sandboxes")).map(
      sandboxInfo,
    );
  }

  #get<T>(below: string, options: CallOptions): Promise<T> {
    return this.#client.fetch(Call.of(options), this.#root + below);
  }

  #post<T>(
    below: string,
    fields: object | undefined,
    options: CallOptions,
    method?: Request["method"],
  ): Promise<T> {
    return this.#client.operate(Call.of(options), post(this.#root + below, fields, method));
  }

  /** Describes the sandbox as it is now. */
  async info(options: CallOptions = {}): Promise<SandboxInfo> {
    return sandboxInfo(await this.#get("", known(options)));
  }

  /** Changes all of these settings, or none. Limits hold at once, for all processes. */
  async update(settings: UpdateOptions): Promise<SandboxInfo> {
    const request = await updateRequest(settings, () => this.#get("", settings));
    return sandboxInfo(await this.#post("", request, settings, "PATCH"));
  }

  /** What it used over the last hour, oldest first. The last sample is taken now. */
  async metrics(options: CallOptions = {}): Promise<Metrics[]> {
    return (await this.#get<Wire["Metrics"][]>("/metrics", known(options))).map(sample);
  }

  /** Has the sandbox time out this many seconds from now, or with null never. */
  async setTimeout(timeout: number | null, options: CallOptions = {}): Promise<SandboxInfo> {
    return sandboxInfo(
      await this.#post("/timeout", { timeout } satisfies Wire["SetTimeout"], known(options)),
    );
  }

  /** Ends the sandbox's processes, waits for its uploads to buckets, and removes its files. */
  async delete(options: CallOptions = {}): Promise<void> {
    await this.#post("", undefined, known(options), "DELETE");
  }

  /** Deletes it if need be, then its automatic snapshots and all that only they needed. */
  purge(options: CallOptions = {}): Promise<PruneReport> {
    return this.store.purge(this.id, options);
  }

  /**
   * Runs text with bash, or a list as a program and its arguments, and waits for the end.
   * A non-zero exit throws nothing. At `timeout` this throws `Timeout`, with `result` set.
   */
  run(command: CommandLine, options: RunOptions = {}): Promise<CommandResult> {
    return run(this.#client, this.#root, command, options);
  }

  /**
   * Runs code in one of the image's Jupyter kernels, which keeps its variables. An exception in the
   * code is the result's `error`. At `timeout` this throws `Timeout`, with `execution` set.
   */
  async runCode(code: string, ...args: Leading<string, CodeOptions>): Promise<Execution> {
    const options = gather<CodeOptions>(args, ["language", "timeout"]);
    return runCode(this.#client, this.#root, code, options);
  }

  /** Starts a command in the background. `stdin: true` or `pty` keeps its input open. */
  start(command: CommandLine, options: StartOptions = {}): Promise<Command> {
    return start(this.#client, this.#root, command, options);
  }

  /** Describes the commands that are running, and those that ended lately. */
  async commands(options: CallOptions = {}): Promise<CommandInfo[]> {
    return (await this.#get<Wire["CommandInfo"][]>("/commands", known(options))).map(commandInfo);
  }

  /** Finds a command that was started earlier, by any client. */
  async attach(id: string, options: CallOptions = {}): Promise<Command> {
    return new Command(
      this.#client,
      this.#root,
      await this.#get(`/commands/${segment(id)}`, known(options)),
    );
  }

  /** Describes its services by name, each with its state and its recent output. */
  async services(options: CallOptions = {}): Promise<Record<string, ServiceInfo>> {
    return serviceInfos(await this.#get("/services", known(options)));
  }

  /** Kills a service, starts it again, and waits until it is ready. */
  async restartService(name: string, options: CallOptions = {}): Promise<ServiceInfo> {
    const request: Wire["StartServices"] = { restart: String(name) };
    return serviceInfos(await this.#post("/services", request, known(options)))[name]!;
  }

  /** Makes a user and `groups`, where they are missing, and joins them. Gives the uid. */
  async addUser(
    name: string,
    options: CallOptions & { groups?: Iterable<string> } = {},
  ): Promise<number> {
    const groups = several("groups", known(options, "groups").groups);
    return this.#post("/users", { name, groups } satisfies Wire["AddUser"], options);
  }

  /** Makes a group, unless there is one. Gives the gid. */
  async addGroup(name: string, options: CallOptions = {}): Promise<number> {
    return this.#post("/groups", { name } satisfies Wire["AddGroup"], known(options));
  }

  /** Records all its changes to its image, under a name if one is given. The snapshot outlives it. */
  async snapshot(
    ...args: LeadingTwo<string, Iterable<string>, SnapshotOptions>
  ): Promise<Snapshot> {
    const options = gather<SnapshotOptions>(args, ["name", "exclude"]);
    const { name, exclude, retention, keepEnv } = known(
      options,
      "name",
      "exclude",
      "retention",
      "keepEnv",
    );
    const lists = { exclude: several("exclude", exclude), keep_env: several("keepEnv", keepEnv) };
    return snapshotInfo(
      await this.#post(
        "/snapshots",
        { name, retention, ...lists } satisfies Wire["TakeSnapshot"],
        options,
      ),
    );
  }

  /**
   * What changed from `snapshot` to a second argument, or else to this sandbox as it is now.
   * Either may be a sandbox, so `fork.diff(box)` is what the fork has that `box` has not.
   */
  async diff(snapshot: Comparable, ...args: Leading<Comparable, DiffOptions>): Promise<Change[]> {
    const { other = this, ...options } = gather<DiffOptions>(args, ["other"]);
    return this.store.diff(snapshot, other, options);
  }

  /** The same changes as a patch for `git apply`. See `Store.patch`. */
  async patch(
    snapshot: Comparable,
    ...args: LeadingTwo<Comparable, Path, DiffOptions>
  ): Promise<string> {
    const { other = this, ...options } = gather<DiffOptions>(args, ["other", "root"]);
    return this.store.patch(snapshot, other, options);
  }

  /** Puts all files, or some paths and what is below them, back as the snapshot has them. */
  async restore(
    snapshot: AnySnapshot,
    ...args: Leading<Iterable<Path>, RestoreOptions>
  ): Promise<RestoreReport> {
    const options = known(gather<RestoreOptions>(args, ["paths"]), "paths", "stopProcesses");
    const request: Wire["RestoreSnapshot"] = {
      ...changeRequest(options),
      snapshot: reference(snapshot),
    };
    return restoreReport(await this.#post("/restore", request, options));
  }

  /**
   * Takes back one step, or the latest that is not undone yet, and keeps all later work.
   * It throws `Conflict` where later work changed the same lines, unless `onConflict` settles that.
   */
  async undo(...args: LeadingTwo<Step, Iterable<Path>, UndoOptions>): Promise<RestoreReport> {
    const options = gather<UndoOptions>(args, ["step", "paths", "onConflict"]);
    known(options, "step", "paths", "onConflict", "stopProcesses");
    const request: Wire["UndoStep"] = { ...changeRequest(options), step: stepId(options.step) };
    return restoreReport(await this.#post("/undo", request, options));
  }

  /**
   * Brings in what another sandbox or a snapshot has changed since the two parted.
   * It throws `Conflict` where both changed the same lines, unless `onConflict` settles that.
   */
  async merge(
    other: Comparable,
    ...args: Leading<Iterable<Path>, MergeOptions>
  ): Promise<RestoreReport> {
    const options = gather<MergeOptions>(args, ["paths", "onConflict"]);
    known(options, "paths", "onConflict", "stopProcesses");
    const request: Wire["MergeFrom"] = { ...changeRequest(options), other: reference(other) };
    return restoreReport(await this.#post("/merge", request, options));
  }

  /**
   * Makes a sandbox with this one's settings, and its files or those of a snapshot.
   * Processes are not copied, and neither are the name and the timeout.
   */
  async fork(...args: Leading<AnySnapshot, ForkOptions>): Promise<Sandbox> {
    const options = gather<ForkOptions>(args, ["snapshot"]);
    const { snapshot, name, metadata, timeout } = known(
      options,
      "snapshot",
      "name",
      "metadata",
      "timeout",
    );
    const request = post<Wire["ForkSandbox"]>(`${this.#root}/fork`, {
      ...{ name, timeout },
      snapshot: snapshot === undefined ? undefined : reference(snapshot),
      metadata: mapValues("metadata", metadata),
    });
    return Sandbox.#make(this.#client, request, options);
  }

  /** Its steps, oldest first: all, or those that changed a path or something below it. */
  async log(...args: Leading<Path, LogOptions>): Promise<LogEntry[]> {
    const options = known(
      gather<LogOptions>(args, ["path"]),
      "path",
      "limit",
      "olderThan",
      "maxChanges",
    );
    const route = query<Wire["log_query"]>("/log", {
      path: optionalToWire(options.path),
      limit: options.limit,
      older_than: stepId(options.olderThan),
      max_changes: options.maxChanges,
    });
    return (await this.#get<Wire["LogEntry"][]>(route, options)).map(logEntry);
  }

  /** The same steps, newest first, fetched a page at a time. */
  async *steps(...args: Leading<Path, StepsOptions>): AsyncGenerator<LogEntry, void> {
    const options = known(gather<StepsOptions>(args, ["path"]), "path", "maxChanges");
    for (let olderThan: LogEntry | undefined; ;) {
      const page = await this.log({ ...options, limit: STEPS_IN_A_PAGE, olderThan });
      olderThan = page[0];
      yield* page.reverse();
      if (page.length < STEPS_IN_A_PAGE) return;
    }
  }

  /** Shows a bucket as the folder `path`. */
  async mount(path: Path, mount: Mount, options: CallOptions = {}): Promise<MountInfo> {
    return mountInfo(await this.#post("/mounts", await Mount.request(path, mount), known(options)));
  }

  /** Describes its mounts, each with what it has still to upload. */
  async mounts(options: CallOptions = {}): Promise<MountInfo[]> {
    return (await this.#get<Wire["MountInfo"][]>("/mounts", known(options))).map(mountInfo);
  }

  /**
   * Waits until the changes in every mount, or in the one at a path, are in the bucket.
   * `MountFailed` names the files that are not, and `VersionConflict` those that another changed.
   */
  async flush(...args: Leading<Path, CallOptions & { path?: Path }>): Promise<void> {
    const options = known(gather<CallOptions & { path?: Path }>(args, ["path"]), "path");
    await this.#post(
      "/mounts/flush",
      { path: optionalToWire(options.path) } satisfies Wire["FlushMounts"],
      options,
    );
  }

  /** Flushes a mount and removes it. `discard` gives up what is not in the bucket yet. */
  async unmount(path: Path, options: CallOptions & { discard?: boolean } = {}): Promise<void> {
    const request: Wire["Unmount"] = {
      path: toWire(path),
      discard: known(options, "discard").discard,
    };
    await this.#post("/mounts/unmount", request, options);
  }

  /** Replaces its volumes: at once if it is stopped, and otherwise when it next stops. */
  async setVolumes(
    volumes: Record<string, AnyVolume | VolumeMount>,
    options: CallOptions = {},
  ): Promise<SandboxInfo> {
    const request: Wire["SetVolumes"] = { volumes: volumeRequests(volumes) };
    return sandboxInfo(await this.#post("/volumes", request, known(options)));
  }

  /** Where it may connect, and what was refused lately. */
  async network(options: CallOptions = {}): Promise<NetworkInfo> {
    return networkInfo(await this.#get("/network", known(options)));
  }

  /** Replaces all of its network rules. */
  async setNetwork(
    network: NetworkRules | boolean,
    options: CallOptions = {},
  ): Promise<NetworkInfo> {
    return networkInfo(
      await this.#post("/network", networkRequest(network), known(options), "PUT"),
    );
  }

  /** How to reach a port by HTTP. It needs its token until it is made `public`. */
  async port(port: number, options: PortOptions = {}): Promise<PortInfo> {
    if (!(Number.isInteger(port) && port >= 1 && port <= 65535)) {
      throw new InvalidArgument(`a port is from 1 to 65535, not ${port}`);
    }
    const request: Wire["ExposePort"] = { public: known(options, "public").public };
    return this.#post<Wire["PortInfo"]>(`/ports/${port}`, request, options);
  }

  /** A URL for a path on a port. Unless the port is public, the token is in its query. */
  async url(
    port: number,
    ...args: Leading<string, PortOptions & { path?: string }>
  ): Promise<string> {
    const { path = "/", ...options } = gather<PortOptions & { path?: string }>(args, [
      "path",
      "public",
    ]);
    return portUrl(await this.port(port, options), path);
  }

  /** Freezes its processes. Its files stay reachable. */
  async pause(options: CallOptions = {}): Promise<SandboxInfo> {
    return sandboxInfo(await this.#post("/pause", undefined, known(options)));
  }

  /** Ends its processes. Its files stay reachable. */
  async stop(options: CallOptions = {}): Promise<SandboxInfo> {
    return sandboxInfo(await this.#post("/stop", undefined, known(options)));
  }

  /** Lets a paused or stopped sandbox run again. */
  async resume(options: CallOptions = {}): Promise<SandboxInfo> {
    return sandboxInfo(await this.#post("/resume", undefined, known(options)));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.delete().catch((error: unknown) => {
      if (!(error instanceof SandboxGone)) throw error;
    });
  }
}
