import { constants } from "node:buffer";

import {
  InvalidArgument,
  IsADirectory,
  LimitExceeded,
  NotADirectory,
  NotFound,
} from "../errors.js";
import { locally } from "../failures.js";
import { excluding } from "../folders/exclude.js";
import { unpack } from "../folders/unpack.js";
import { Call } from "../http/call.js";
import type { Client } from "../http/client.js";
import { refusal } from "../http/reply.js";
import { query } from "../http/request.js";
import {
  ACCESS,
  type AccessOptions,
  type Leading,
  TRANSFER,
  type TransferOptions,
  fileRequest,
  gather,
  known,
  several,
} from "../options.js";
import type { Path } from "../paths.js";
import type { Wire } from "../wire.js";
import { receiveArchive } from "./archives.js";
import { type Bytes, TEXT, type TextOptions, decoder } from "./content.js";
import { Download } from "./download.js";
import { localPath, saveFile } from "./local.js";
import {
  type Excluding,
  type FileInfo,
  type TransferReport,
  fileInfo,
  newReport,
} from "./types.js";

export interface ReadOptions extends TransferOptions {
  offset?: number;
  length?: number;
  /** Fail with `VersionConflict` unless the file has this version. */
  ifVersion?: string;
}

export interface StatOptions extends AccessOptions {
  followSymlinks?: boolean;
}

export interface ListOptions extends AccessOptions {
  path?: Path;
  /** How many levels to list. The default is 1. */
  depth?: number;
}

export interface DownloadOptions extends TransferOptions, Excluding {
  /** For a file: fail with `VersionConflict` unless it has this version. */
  ifVersion?: string;
}

export function refuseForFolder<O>(options: O, ...names: (keyof O & string)[]): void {
  const name = names.find((name) => options[name] != null && options[name] !== false);
  if (name) throw new InvalidArgument(`${name} applies to a single file, not to a folder`);
}

/** Relative paths start at the sandbox's cwd. A snapshot's files take no `user` and no roots. */
export class ReadableFiles {
  /** @internal */
  protected readonly client: Client;
  /** @internal The route of the sandbox, snapshot or volume. */
  protected readonly root: string;

  /** @internal */
  constructor(client: Client, root: string) {
    [this.client, this.root] = [client, root];
  }

  /** Reads a file, or `length` bytes from `offset`. `encoding: null` gives bytes. */
  read(path: Path, options?: ReadOptions & TextOptions): Promise<string>;
  read(path: Path, options: ReadOptions & { encoding: null }): Promise<Bytes>;
  async read(
    path: Path,
    options: ReadOptions & Omit<TextOptions, "encoding"> & { encoding?: string | null } = {},
  ): Promise<string | Uint8Array> {
    known(options, ...TRANSFER, ...TEXT, "offset", "length", "ifVersion");
    const decode = options.encoding === null ? undefined : decoder(options as TextOptions);
    const { offset, length, ifVersion } = options;
    const request = { ...fileRequest(path, options), offset, length, if_version: ifVersion };
    const call = new Call(options);
    const data = await Download.whole(this.client, call, this.root, request, (file) => file.all());
    if (decode && data.length > constants.MAX_STRING_LENGTH) {
      const remedy = "read it with encoding: null, or open it";
      throw new LimitExceeded(`${data.length} bytes do not fit in a string; ${remedy}`);
    }
    return decode ? decode(data, true) : data;
  }

  /** Describes what is at the path: a link itself, unless `followSymlinks` is set. */
  async stat(path: Path, options: StatOptions = {}): Promise<FileInfo> {
    const { followSymlinks } = known(options, ...ACCESS, "followSymlinks");
    const request = { ...fileRequest(path, options), follow_symlinks: followSymlinks };
    const route = query<Wire["stat_query"]>(`${this.root}/files/stat`, request);
    return fileInfo(await this.client.fetch(Call.of(options), route));
  }

  /** Whether anything is at the path. If the user may not know, `PermissionDenied`. */
  async exists(path: Path, options: StatOptions = {}): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      if (!(error instanceof NotFound || error instanceof NotADirectory)) throw error;
      // A snapshot or a volume that is missing has the same code as a path that is.
      if (!this.root.startsWith("/sandboxes/"))
        await this.client.fetch(Call.of(options), this.root);
      return false;
    }
  }

  /** Lists `depth` levels of a folder: sorted by name, each folder before its content. */
  async list(...args: Leading<Path, ListOptions>): Promise<FileInfo[]> {
    const options = known(gather<ListOptions>(args, ["path"]), ...ACCESS, "path", "depth");
    const request = { ...fileRequest(options.path ?? ".", options), depth: options.depth ?? 1 };
    const route = query<Wire["list_query"]>(`${this.root}/files/list`, request);
    return this.client.fetch(Call.of(options), route, async (reply) => {
      const entries = [];
      for await (const line of reply.lines<Wire["ListLine"]>()) {
        if ("error" in line) throw refusal(line.error);
        if ("end" in line) break;
        entries.push(fileInfo(line.entry));
      }
      await reply.finish();
      return entries;
    });
  }

  /** Makes `localPath` a copy of a file or a folder. It appears only when it is whole. */
  async download(
    remotePath: Path,
    local: string | URL,
    options: DownloadOptions = {},
  ): Promise<TransferReport> {
    known(options, ...TRANSFER, "exclude", "ifVersion");
    const [call, target] = [new Call(options), localPath(local)];
    const [where, exclude] = [
      fileRequest(remotePath, options),
      several("exclude", options.exclude),
    ];
    let isFile = false;
    try {
      const request = { ...where, stable: true, if_version: options.ifVersion };
      const save = (file: Download) => (
        (isFile = true),
        locally(target, () => saveFile(file, target))
      );
      return newReport(1, await Download.whole(this.client, call, this.root, request, save));
    } catch (error) {
      if (isFile || !(error instanceof IsADirectory)) throw error;
    }
    refuseForFolder(options, "ifVersion");
    // A snapshot's export takes no rules.
    const [route, excludes] = this.root.startsWith("/snapshots/")
      ? [query(`${this.root}/tar`, { path: where.path }), excluding(exclude)]
      : [query(`${this.root}/files/tar`, { ...where, exclude }), excluding([])];
    return receiveArchive(this.client, call, route, true, (tar) =>
      locally(target, () => unpack(call, tar, target, excludes)),
    );
  }
}
