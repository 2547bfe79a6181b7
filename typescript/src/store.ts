/** A server's snapshots, which need no sandbox. */

import { diff, patch } from "./compare.js";
import { type ArchiveOptions, exportInto, sendContent } from "./files/archives.js";
import type { Content, Destination } from "./files/content.js";
import { ReadableFiles } from "./files/readable.js";
import type { TransferReport } from "./files/types.js";
import { Call } from "./http/call.js";
import { Client } from "./http/client.js";
import { post, query, segment } from "./http/request.js";
import {
  type CallOptions,
  type Leading,
  PACE,
  type PaceOptions,
  SERVER,
  type ServerOptions,
  gather,
  known,
  only,
} from "./options.js";
import { type Path, optionalToWire } from "./paths.js";
import {
  type AnySnapshot,
  type Change,
  type Snapshot,
  reference,
  snapshotInfo,
} from "./results.js";
import type { Wire } from "./wire.js";

/** A snapshot, or a sandbox, which stands for its files as they are now. */
export type Comparable = AnySnapshot | { id: string; fork: unknown };

export interface CompareOptions extends CallOptions {
  /** Compare only what is below this. A patch's paths start here. */
  root?: Path;
}

export interface GcReport {
  /** Automatic snapshots that were past their retention. */
  snapshotsRemoved: number;
  bytesFreed: number;
  bytesKept: number;
}

export interface VerifyReport {
  ok: boolean;
  snapshots: number;
  /** How much was read and checked. */
  bytes: number;
  /** The first 1,000 faults. */
  problems: string[];
  /** The ids of the snapshots that cannot be restored whole. */
  damagedSnapshots: string[];
}

export interface Kept {
  /** Of a snapshot or a sandbox, or else the name of a node or a tenant. */
  id: string;
  reason: string;
}

export interface PruneReport {
  snapshotsRemoved: number;
  bytesFreed: number;
  /** What may still hold files of the deleted sandboxes. */
  kept: Kept[];
}

export interface ItemUsage {
  id: string;
  name: string | null;
  bytes: number;
}

/** Bytes on the disk. What is shared between tenants is null for a tenant's key. */
export interface DiskUsage {
  /** In a cluster, the node that answered. All but `store` are that node's alone. */
  node: string | null;
  sandboxes: ItemUsage[];
  volumes: ItemUsage[];
  /** For the server's own key: each tenant's sandboxes and volumes together. */
  tenants: ItemUsage[];
  store: number;
  storeCache: number | null;
  layers: number | null;
  images: number | null;
  free: number | null;
}

function compareRequest(
  older: Comparable,
  newer: Comparable,
  root: Path | undefined,
): Wire["diff_query"] {
  const side = typeof newer === "object" && newer && "fork" in newer ? "sandbox" : "to";
  return { from: reference(older), [side]: reference(newer), root: optionalToWire(root) };
}

const routeOf = (snapshot: AnySnapshot) => `/snapshots/${segment(reference(snapshot))}`;

/** The snapshots of a server. A snapshot's id or name serves wherever a `Snapshot` does. */
export class Store {
  readonly #client: Client;

  constructor(options: ServerOptions = {}) {
    this.#client = options instanceof Client ? options : Client.of(only(options, SERVER));
  }

  /** Finds a snapshot. Of several with one name, it is the newest. */
  async get(snapshot: AnySnapshot, options: CallOptions = {}): Promise<Snapshot> {
    return snapshotInfo(await this.#client.fetch(Call.of(known(options)), routeOf(snapshot)));
  }

  /** Oldest first. `sandbox` keeps those of that id, and `all` adds the automatic ones. */
  async list(options: CallOptions & { sandbox?: string; all?: boolean } = {}): Promise<Snapshot[]> {
    const { sandbox, all } = known(options, "sandbox", "all");
    const route = query<Wire["list_snapshots_query"]>("/snapshots", { sandbox, all });
    return (await this.#client.fetch<Wire["SnapshotInfo"][]>(Call.of(options), route)).map(
      snapshotInfo,
    );
  }

  /** Makes a snapshot of this name with the same files. The name serves as an `image`. */
  async name(snapshot: AnySnapshot, name: string, options: CallOptions = {}): Promise<Snapshot> {
    const request = post<Wire["NameSnapshot"]>(`${routeOf(snapshot)}/name`, { name });
    return snapshotInfo(await this.#client.operate(Call.of(known(options)), request));
  }

  /** Removes a snapshot. Its data stays until `gc`. */
  async delete(snapshot: AnySnapshot, options: CallOptions = {}): Promise<void> {
    await this.#client.operate(Call.of(known(options)), {
      method: "DELETE",
      route: routeOf(snapshot),
    });
  }

  /** The snapshot's files, with those of its image. */
  files(snapshot: AnySnapshot): ReadableFiles {
    return new ReadableFiles(this.#client, routeOf(snapshot));
  }

  /** What changed from `snapshot` to `other`. Either may be a sandbox. */
  async diff(
    snapshot: Comparable,
    other: Comparable,
    options: CompareOptions = {},
  ): Promise<Change[]> {
    const { root = "/" } = known(options, "root");
    return diff(this.#client, Call.of(options), compareRequest(snapshot, other, root));
  }

  /**
   * The same changes as a patch for `git apply`. The default `root` is where the work was:
   * /workspace, unless that is empty. Bytes that are not UTF-8 are kept as in paths.
   */
  async patch(
    snapshot: Comparable,
    other: Comparable,
    ...args: Leading<Path, CompareOptions>
  ): Promise<string> {
    const options = known(gather<CompareOptions>(args, ["root"]), "root");
    return patch(this.#client, Call.of(options), compareRequest(snapshot, other, options.root));
  }

  /**
   * Writes a snapshot to a stream as a tar, which `importTar` restores exactly.
   * With `path`, it writes the content of that folder instead, as a plain tar.
   */
  async exportTar(
    snapshot: AnySnapshot,
    into: Destination,
    options: ArchiveOptions & { path?: Path } = {},
  ): Promise<TransferReport> {
    const { path, compression } = known(options, ...PACE, "path", "compression", "preventClose");
    const request: Wire["export_snapshot_query"] = { path: optionalToWire(path), compression };
    return exportInto(
      this.#client,
      new Call(options),
      query(`${routeOf(snapshot)}/tar`, request),
      into,
      options,
    );
  }

  /** Makes a snapshot of an exported one, or of any other tar as its /workspace. */
  async importTar(
    source: Exclude<Content, string>,
    options: PaceOptions & { name?: string } = {},
  ): Promise<Snapshot> {
    const { name } = known(options, ...PACE, "name");
    const route = query<Wire["import_snapshot_query"]>("/snapshots", { name });
    return snapshotInfo(
      await sendContent(this.#client, new Call(options), { method: "PUT", route }, source),
    );
  }

  #post<T>(route: string, options: CallOptions): Promise<T> {
    return this.#client.operate(Call.of(known(options)), post(route));
  }

  /** Removes the automatic snapshots that are past retention, and data that nothing needs. */
  async gc(options: CallOptions = {}): Promise<GcReport> {
    const reply = await this.#post<Wire["GcReport"]>("/store/gc", options);
    return {
      snapshotsRemoved: reply.snapshots_removed,
      bytesFreed: reply.bytes_freed,
      bytesKept: reply.bytes_kept,
    };
  }

  async #prune(route: string, options: CallOptions): Promise<PruneReport> {
    const reply = await this.#post<Wire["PruneReport"]>(route, options);
    return {
      snapshotsRemoved: reply.snapshots_removed,
      bytesFreed: reply.bytes_freed,
      kept: reply.kept,
    };
  }

  /** Removes deleted sandboxes' automatic snapshots now, with all that only they needed. */
  prune(options: CallOptions = {}): Promise<PruneReport> {
    return this.#prune("/store/prune", options);
  }

  /** As `prune`, for the sandbox with this id. If it is not deleted yet, this deletes it. */
  async purge(sandbox: string, options: CallOptions = {}): Promise<PruneReport> {
    return this.#prune(`/sandboxes/${segment(sandbox)}/purge`, options);
  }

  /** What each sandbox and volume, the store, layers and images take of the disk. */
  async df(options: CallOptions = {}): Promise<DiskUsage> {
    const reply = await this.#client.fetch<Wire["DiskUsage"]>(Call.of(known(options)), "/df");
    const {
      node = null,
      store,
      store_cache: storeCache = null,
      layers = null,
      images = null,
      free = null,
    } = reply;
    const items = (all: Wire["ItemUsage"][]) =>
      all.map(({ id, name = null, bytes }) => ({ id, name, bytes }));
    const lists = {
      sandboxes: items(reply.sandboxes),
      volumes: items(reply.volumes),
      tenants: items(reply.tenants),
    };
    return { node, ...lists, store, storeCache, layers, images, free };
  }

  /** Reads and checks the whole store. Damage is in the report, and throws nothing. */
  async verify(options: CallOptions = {}): Promise<VerifyReport> {
    const reply = await this.#post<Wire["VerifyReport"]>("/store/verify", options);
    const { snapshots, bytes, problems, damaged_snapshots: damagedSnapshots } = reply;
    return {
      ok: problems.length + damagedSnapshots.length === 0,
      snapshots,
      bytes,
      problems,
      damagedSnapshots,
    };
  }
}
