/** The values that file calls take and give. */

import { type TransferOptions, withHidden } from "../options.js";
import { fromWire, optionalFromWire } from "../paths.js";
import type { Wire } from "../wire.js";

export type FileKind = Wire["FileKind"];
export type Overwrite = Wire["Overwrite"];

export interface FileInfo {
  name: string;
  path: string;
  kind: FileKind;
  size: number;
  /** The permission bits, with setuid, setgid and sticky. */
  mode: number;
  owner: string;
  group: string;
  uid: number;
  gid: number;
  modified: Date;
  /** Not enumerable, so that `JSON.stringify` takes the rest. */
  modifiedNs: bigint;
  symlinkTarget: string | null;
  /** Changes whenever the content or the metadata does. Compare it only for equality. */
  version: string;
  /** The same for two paths that name one file at this moment. Null in a snapshot. */
  identity: string | null;
}

export function fileInfo(reply: Wire["FileInfo"]): FileInfo {
  const { kind, size, mode, owner, group, uid, gid, version } = reply;
  const modifiedNs = BigInt(reply.modified_ns);
  const info = {
    name: fromWire(reply.name),
    path: fromWire(reply.path),
    ...{ kind, size, mode, owner, group, uid, gid, version },
    modified: new Date(Number(modifiedNs / 1_000_000n)),
    symlinkTarget: optionalFromWire(reply.symlink_target),
    identity: reply.identity ?? null,
  };
  return withHidden(info, { modifiedNs });
}

export interface Skipped {
  path: string;
  reason: string;
}

export function skipped(replies: Wire["Skipped"][]): Skipped[] {
  return replies.map(({ path, reason }) => ({ path: fromWire(path), reason }));
}

export interface TransferReport {
  /** Files, folders and links, not counting the top folder. */
  entries: number;
  bytes: number;
  /** The first 10,000 things left out, with paths relative to the top folder. */
  skipped: Skipped[];
  skippedCount: number;
}

const MAX_SKIPPED_LISTED = 10_000;

export function transferReport(reply: Wire["TransferReport"]): TransferReport {
  const { entries, bytes } = reply;
  return { entries, bytes, skipped: skipped(reply.skipped), skippedCount: reply.skipped_count };
}

export function newReport(entries = 0, bytes = 0): TransferReport {
  return { entries, bytes, skipped: [], skippedCount: 0 };
}

export function skip(report: TransferReport, path: string, reason: string): void {
  if (report.skippedCount++ < MAX_SKIPPED_LISTED) report.skipped.push({ path, reason });
}

/** What arrived, with all that either side left out. */
export function combined(packed: TransferReport, unpacked: TransferReport): TransferReport {
  return {
    ...unpacked,
    skipped: [...packed.skipped, ...unpacked.skipped].slice(0, MAX_SKIPPED_LISTED),
    skippedCount: packed.skippedCount + unpacked.skippedCount,
  };
}

/** What all ways to write a file take. */
export interface CommitOptions extends TransferOptions {
  /** The permission bits. */
  mode?: number;
  overwrite?: Overwrite;
  append?: boolean;
  /** Fail with `VersionConflict` unless the file has this version. */
  ifVersion?: string;
  /** `sha256:HEX` or `blake3:HEX` of the bytes sent. */
  checksum?: string;
  /** Return only once the file would outlive a power cut. */
  sync?: boolean;
}

export interface Excluding {
  /** What to leave out of a folder, as gitignore rules. */
  exclude?: Iterable<string>;
}
