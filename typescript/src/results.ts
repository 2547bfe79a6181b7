/** The values that commands and the history calls give. */

import type { Bytes } from "./files/content.js";
import { type Skipped, type FileKind, skipped } from "./files/types.js";
import { Network } from "./network.js";
import { mapValues } from "./options.js";
import { fromWire, optionalFromWire } from "./paths.js";
import { type Service, service } from "./services.js";
import type { Wire } from "./wire.js";

export type ChangeKind = Wire["ChangeKind"];
export type NoiseKind = Wire["NoiseKind"];
export type LogKind = Wire["LogEvent"]["kind"];
export type OnConflict = Wire["OnConflict"];

/** Describes a snapshot. */
export interface Snapshot {
  id: string;
  name: string | null;
  /** The id of the snapshot that the sandbox last took, was restored to, or started from. */
  parent: string | null;
  /** The id of the sandbox that it was taken of. Null for an import. */
  sandbox: string | null;
  /** Taken by another call for its own needs, and removed in time. */
  automatic: boolean;
  image: string;
  created: Date;
  exclude: string[];
  /** The first 10,000 things left out, by absolute path. */
  skipped: Skipped[];
  skippedCount: number;
  /** How much the store grew by. */
  storedBytes: number;
  /** When its retention ends. */
  expires: Date | null;
  /** The rules that it was taken under, if they closed anything. */
  network: Network | null;
  /** This and the next six are what a sandbox that starts from it has. */
  env: Record<string, string>;
  user: string | null;
  cwd: string | null;
  sudo: boolean;
  entrypoint: string[];
  cmd: string[];
  services: Record<string, Service>;
  /** The variables that it left out, because they look like credentials. */
  withheld: string[];
}

/** A snapshot, or its id or name. */
export type AnySnapshot = Snapshot | string;

export function reference(snapshot: { id: string } | string): string {
  const id = typeof snapshot === "string" ? snapshot : snapshot?.id;
  if (typeof id === "string") return id;
  const hint = snapshot === null ? "; a result has snapshots only with track: true" : "";
  throw new TypeError(`expected a snapshot, its id or its name${hint}`);
}

export function snapshotInfo(reply: Wire["SnapshotInfo"]): Snapshot {
  const { id, name = null, parent = null, sandbox = null, automatic, image, exclude } = reply;
  const { env = {}, user = null, cwd, sudo, services, withheld = [] } = reply.settings ?? {};
  return {
    ...{ id, name, parent, sandbox, automatic, image, exclude, env, user, withheld },
    created: new Date(reply.created_at_ms),
    skipped: skipped(reply.skipped),
    skippedCount: reply.skipped_count,
    storedBytes: reply.stored_bytes,
    expires: reply.expires_at_ms ? new Date(reply.expires_at_ms) : null,
    network: reply.network ? new Network(reply.network) : null,
    cwd: optionalFromWire(cwd),
    sudo: sudo ?? true,
    entrypoint: reply.settings?.entrypoint ?? [],
    cmd: reply.settings?.cmd ?? [],
    services: mapValues("services", services, service),
  };
}

/** Says that a path is one that programs make along the way. */
export interface Noise {
  kind: NoiseKind;
  /** The outermost part of the path that is noise, such as the `.git` folder. */
  top: string;
}

export interface Change {
  /** Absolute. */
  path: string;
  kind: ChangeKind;
  /** What is at the path now or, if it was removed, what was. */
  fileKind: FileKind;
  /** Null for source, which is all else. */
  noise: Noise | null;
}

export function change({ path, kind, file_kind: fileKind, noise }: Wire["Change"]): Change {
  const top = noise ? { kind: noise.kind, top: fromWire(noise.top) } : null;
  return { path: fromWire(path), kind, fileKind, noise: top };
}

export interface CommandInfo {
  id: string;
  /** As seen inside the sandbox. */
  pid: number;
  command: string | string[];
  user: string;
  cwd: string;
  pty: boolean;
  started: Date;
  /** Null while it runs. */
  exitCode: number | null;
  /** It was killed because its sandbox or the server stopped. */
  interrupted: boolean;
  /** For a step of `runCode`, whose code is the `command`. */
  language: string | null;
}

export function commandInfo(reply: Wire["CommandInfo"]): CommandInfo {
  const { id, pid, user, pty, language = null } = reply;
  return {
    ...{ id, pid, user, pty, language },
    command: optionalFromWire(reply.script) ?? reply.argv.map(fromWire),
    cwd: fromWire(reply.cwd),
    started: new Date(reply.started_at_ms),
    exitCode: reply.exit?.code ?? null,
    interrupted: reply.exit?.interrupted ?? false,
  };
}

/** What a command, or a piece of code, did to the files. */
export interface Tracked {
  /** The id of its entry in the log. */
  step: string;
  /** If it was tracked, like the two snapshots below: what differs between them. */
  changes: Change[] | null;
  before: Snapshot | null;
  after: Snapshot | null;
  /** If it was tracked: the mounts, in which changes are not recorded. */
  uncovered: string[];
  /** In a tracked sandbox: why its changes could not be recorded. */
  gap: string | null;
}

export interface CommandResult extends Tracked {
  /** 128 plus the signal's number, if a signal ended the command. */
  exitCode: number;
  /** Read as UTF-8, with U+FFFD for bytes that are not. */
  stdout: string;
  stderr: string;
  /** The exact bytes. These two are not enumerable, so that a result prints well. */
  stdoutBytes: Bytes;
  stderrBytes: Bytes;
  signal: number | null;
  outOfMemory: boolean;
  /** A restart of the server ended it. */
  interrupted: boolean;
  /** How many bytes of output are missing here. */
  dropped: number;
  truncated: boolean;
}

export interface ProcessInfo {
  /** As the sandbox sees it. */
  pid: number;
  /** The start of its command line. */
  command: string;
}

export interface RestoreReport {
  /** The files as they were just before. Restoring this undoes the restore. */
  before: Snapshot;
  /** How many paths were added, changed or removed. */
  changed: number;
  /** What `stopProcesses` killed. */
  stopped: ProcessInfo[];
  /** Files that were left as they are, because a process is writing to them. */
  inUse: string[];
  /** The id of its own entry in the log. */
  step: string;
  /** The mounts, in which nothing was put back. */
  uncovered: string[];
  /** From an undo or a merge: the conflicts that `onConflict` settled. */
  conflicts: string[];
  /** From an undo or a merge: caches, logs and the like that both sides changed. Ours stayed. */
  kept: string[];
  /** From a merge: the files of the git refs under which the other side's commits are. */
  refs: string[];
}

const paths = (wire: string[] = []) => wire.map(fromWire);

export function restoreReport(reply: Wire["RestoreReport"]): RestoreReport {
  return {
    before: snapshotInfo(reply.before),
    changed: reply.changed,
    stopped: reply.stopped ?? [],
    inUse: paths(reply.in_use),
    step: reply.step ?? "",
    uncovered: paths(reply.uncovered),
    conflicts: paths(reply.conflicts),
    kept: paths(reply.kept),
    refs: paths(reply.refs),
  };
}

/** One step in a sandbox. It names snapshots by id; they may be gone by now. */
export interface LogEntry {
  id: string;
  kind: LogKind;
  time: Date;
  /** What it changed, if it was tracked: up to 100,000 paths, with noise the first to go. */
  changes: Change[];
  changeCount: number;
  command: CommandInfo | null;
  /** Which file call it was, such as "write", "import" or "remove". */
  call: string | null;
  /** Those that a file call named, or that a restore, an undo or a merge was limited to. */
  paths: string[] | null;
  /** The one that was taken, restored or merged. */
  snapshot: string | null;
  /** The id of the step that an undo took back. */
  undid: string | null;
  /** The id of the one that was merged. */
  sandbox: string | null;
  /** The snapshot of the files just before it, if it was tracked. */
  before: string | null;
  after: string | null;
  /** It has not ended, so its changes are those so far. */
  running: boolean;
  /** The ids of the steps that were under way meanwhile. */
  overlaps: string[];
  /** The mounts, in which changes are not recorded. */
  uncovered: string[];
  /** The hosts that the sandbox connected to meanwhile. */
  contacted: string[];
  refused: string[];
  /** Why its changes could not be recorded. They show in a later step. */
  gap: string | null;
}

export function logEntry(reply: Wire["LogEntry"]): LogEntry {
  const { id, kind, before = null, after = null, running = false } = reply;
  const { overlaps = [], contacted = [], refused = [] } = reply;
  return {
    ...{ id, kind, before, after, running, overlaps, contacted, refused },
    time: new Date(reply.at_ms),
    changes: (reply.changes ?? []).map(change),
    changeCount: reply.change_count ?? 0,
    command: reply.kind === "command" ? commandInfo(reply.command) : null,
    call: reply.kind === "file" ? reply.call : null,
    paths: "paths" in reply && reply.paths ? paths(reply.paths) : null,
    snapshot: "snapshot" in reply ? reference(reply.snapshot) : null,
    undid: reply.kind === "undo" ? reply.step : null,
    sandbox: reply.kind === "merge" ? (reply.sandbox ?? null) : null,
    uncovered: paths(reply.uncovered),
    gap: reply.gap?.message ?? null,
  };
}
