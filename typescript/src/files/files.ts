import { stat } from "node:fs/promises";

import { InvalidArgument, LimitExceeded } from "../errors.js";
import { locally } from "../failures.js";
import { excluding } from "../folders/exclude.js";
import { pack } from "../folders/pack.js";
import { Call } from "../http/call.js";
import { AFTER_A_LARGE_BODY, post, query, toJson } from "../http/request.js";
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
import { type Path, asBuffer, fromWire, toWire } from "../paths.js";
import type { Wire } from "../wire.js";
import { type ArchiveOptions, exportInto, sendArchive, sendContent } from "./archives.js";
import {
  type Content,
  type Data,
  type Destination,
  Source,
  TEXT,
  type TextOptions,
  decoder,
  encode,
  withContent,
} from "./content.js";
import { Download } from "./download.js";
import { FileReader, FileWriter } from "./handles.js";
import { localPath, sendFile } from "./local.js";
import { ReadableFiles, refuseForFolder } from "./readable.js";
import {
  type CommitOptions,
  type Excluding,
  type FileInfo,
  type TransferReport,
  combined,
  fileInfo,
  newReport,
  transferReport,
} from "./types.js";
import { Upload, writeBytes, writeRequest } from "./upload.js";
import { Watch } from "./watch.js";

const MAX_BATCH_FILES = 100_000;
const MAX_BATCH_BYTES = 64 << 20;
const COMMIT = [...TRANSFER, "overwrite", "ifVersion", "checksum", "sync"] as const;

export interface WriteOptions extends CommitOptions, TextOptions {
  /** The exact number of bytes that will be written. */
  size?: number;
}

export type BatchOptions = Omit<CommitOptions, "ifVersion" | "checksum"> & TextOptions;
export interface UploadOptions extends CommitOptions, Excluding {}

export interface OpenOptions extends Omit<WriteOptions, "mode" | "append"> {
  /** What `write` calls `mode`. */
  permissions?: number;
}

export type WriteMode = `${"w" | "a" | "x"}${"" | "t" | "b"}`;

export interface WatchOptions extends AccessOptions {
  path?: Path;
  /** The default is true. */
  recursive?: boolean;
  cursor?: string;
}

export interface ExportOptions extends TransferOptions, ArchiveOptions, Excluding {
  /** Only files, folders and symlinks, and no absolute link into itself. */
  portable?: boolean;
}

export interface ImportOptions extends TransferOptions, Excluding {
  maxMembers?: number;
  maxBytes?: number;
  /** Remove what else is there, except mounts and what `exclude` matches. */
  replace?: boolean;
  /** Keep the owners of a sandbox's export. */
  keepOwners?: boolean;
  /** Which members are refused. */
  rules?: Wire["ImportRules"];
  sync?: boolean;
}

/** Relative paths start at its cwd. A call that fails changes nothing, or sets `partial`. */
export class Files extends ReadableFiles {
  #change<T, Fields extends object>(name: string, request: Fields, call: Call): Promise<T> {
    return this.client.operate(call, post(`${this.root}/files/${name}`, request));
  }

  async #changeFile<Fields extends object>(name: string, request: Fields, options: AccessOptions) {
    return fileInfo(await this.#change(name, request, Call.of(options)));
  }

  /** Writes text, bytes, a Blob, a stream or an iterable, making the folders above. */
  write(path: Path, data: Content, options: WriteOptions = {}): Promise<FileInfo> {
    return withContent(data, options, async (content) => {
      known(options, ...COMMIT, ...TEXT, "mode", "append", "size");
      const [call, request] = [new Call(options), writeRequest(path, options)];
      if (!(content instanceof Source)) {
        return fileInfo(await writeBytes(this.client, call, this.root, request, content));
      }
      // Opened first, so that a refusal costs none of the source.
      const upload = await Upload.begin(this.client, call, this.root, request);
      const fill = async () => {
        for await (const piece of content.pieces(call)) await upload.write(piece);
      };
      return fileInfo(await upload.commitAfter(fill));
    });
  }

  /**
   * Writes many small files, given as paths and contents, in order and in one request.
   * It stops at the first failure, whose `completed` says how many were written.
   */
  async batch(
    files: Record<string, Data> | Iterable<readonly [Path, Data]>,
    options: BatchOptions = {},
  ): Promise<FileInfo[]> {
    known(options, ...TRANSFER, ...TEXT, "mode", "overwrite", "append", "sync");
    const call = new Call(options);
    const pairs = Symbol.iterator in files ? [...files] : Object.entries(files);
    const given = pairs.map(([path, data]) => [path, asBuffer(encode(data, options))] as const);
    const bytes = given.reduce((sum, [, data]) => sum + data.length, 0);
    if (given.length > MAX_BATCH_FILES || bytes > MAX_BATCH_BYTES) {
      throw new LimitExceeded(
        `the batch has ${given.length} files and ${bytes} bytes; the limits are ` +
          `${MAX_BATCH_FILES} and ${MAX_BATCH_BYTES}, so split it or upload a folder`,
      );
    }
    // Once, since the roots may be an iterator.
    const shared = writeRequest(".", options);
    const batch: Wire["WriteBatch"] = {
      files: given.map(([path, data]) => ({
        write: { ...shared, path: toWire(path) },
        data: data.toString("base64"),
      })),
    };
    await call.report(0, bytes);
    const request = {
      ...post(`${this.root}/files/batch`),
      json: toJson(batch),
      patience: AFTER_A_LARGE_BODY,
    };
    const written = await this.client.operate<Wire["FileInfo"][]>(call, request);
    // The files are written, so an error from the callback has nothing left to stop.
    await call.report(bytes, bytes).catch(() => {});
    return written.map(fileInfo);
  }

  /** Makes a folder. `parents` and `existOk` are true by default. */
  async makeDir(
    path: Path,
    options: AccessOptions & { mode?: number; parents?: boolean; existOk?: boolean } = {},
  ): Promise<FileInfo> {
    const {
      mode,
      parents = true,
      existOk = true,
    } = known(options, ...ACCESS, "mode", "parents", "existOk");
    const request = { ...fileRequest(path, options), mode, parents, exist_ok: existOk };
    return this.#changeFile<Wire["MakeFolder"]>("make-dir", request, options);
  }

  /** Moves a file or a folder in one step. The folder above `target` must exist. */
  async rename(
    source: Path,
    target: Path,
    options: AccessOptions & { overwrite?: boolean } = {},
  ): Promise<FileInfo> {
    const { overwrite = true } = known(options, ...ACCESS, "overwrite");
    const request = { ...fileRequest(source, options), target: toWire(target), overwrite };
    return this.#changeFile<Wire["RenameFile"]>("rename", request, options);
  }

  /** Removes a file, a link or a folder. Links are never followed. */
  async remove(
    path: Path,
    options: AccessOptions & {
      recursive?: boolean;
      missingOk?: boolean;
      timeout?: number | null;
    } = {},
  ): Promise<void> {
    const { recursive, missingOk } = known(options, ...ACCESS, "recursive", "missingOk", "timeout");
    const request = { ...fileRequest(path, options), recursive, missing_ok: missingOk };
    await this.#change<null, Wire["RemoveFile"]>("remove", request, new Call(options));
  }

  /** Sets permission bits, following a link. */
  async chmod(path: Path, mode: number, options: AccessOptions = {}): Promise<FileInfo> {
    const request = { ...fileRequest(path, known(options, ...ACCESS)), mode };
    return this.#changeFile<Wire["ChangeMode"]>("chmod", request, options);
  }

  /** Sets the owner, the group or both, following a link. */
  async chown(
    path: Path,
    options: AccessOptions & { owner?: string; group?: string },
  ): Promise<FileInfo> {
    const { owner, group } = known(options, ...ACCESS, "owner", "group");
    const request = { ...fileRequest(path, options), owner, group };
    return this.#changeFile<Wire["ChangeOwner"]>("chown", request, options);
  }

  /** The path with every link followed. With `toChange`, a read-only root refuses it. */
  async realPath(
    path: Path,
    options: AccessOptions & { toChange?: boolean } = {},
  ): Promise<string> {
    const { toChange } = known(options, ...ACCESS, "toChange");
    const request = { ...fileRequest(path, options), to_change: toChange };
    const route = query<Wire["real_path_query"]>(`${this.root}/files/real-path`, request);
    return fromWire(await this.client.fetch(Call.of(options), route));
  }

  /** Makes a link at `path` that points to `target`. This is not the order of `fs.symlink`. */
  async symlink(path: Path, target: Path, options: AccessOptions = {}): Promise<FileInfo> {
    const request = { ...fileRequest(path, known(options, ...ACCESS)), target: toWire(target) };
    return this.#changeFile<Wire["MakeSymlink"]>("symlink", request, options);
  }

  /**
   * Makes `remotePath` a copy of a local file or folder, merging into a folder that exists.
   * `exclude` is for a folder. The options of `write` are for a file.
   */
  async upload(
    local: string | URL,
    remotePath: Path,
    options: UploadOptions = {},
  ): Promise<TransferReport> {
    known(options, ...COMMIT, "mode", "append", "exclude");
    const [call, source] = [new Call(options), localPath(local)];
    const excludes = excluding(several("exclude", options.exclude));
    return locally(source, async () => {
      if (!(await stat(source)).isDirectory()) {
        const request = writeRequest(remotePath, options);
        return newReport(1, await sendFile(this.client, call, this.root, request, source));
      }
      refuseForFolder(options, "append", "ifVersion", "mode", "checksum");
      if (options.overwrite !== "in_place") refuseForFolder(options, "overwrite");
      const route = this.#tarRoute({ ...fileRequest(remotePath, options), sync: options.sync });
      let packed = newReport();
      const body = {
        pieces: () => pack(source, excludes, (packed = newReport())),
        repeatable: true,
      };
      const unpacked = transferReport(
        await sendArchive(this.client, call, { method: "PUT", route }, body),
      );
      return combined(packed, unpacked);
    });
  }

  #tarRoute(request: Wire["import_tar_query"] | Wire["export_tar_query"]): string {
    return query(`${this.root}/files/tar`, request);
  }

  /** Writes the content of a folder to a stream, as a tar, and closes the stream. */
  async exportTar(
    path: Path,
    into: Destination,
    options: ExportOptions = {},
  ): Promise<TransferReport> {
    known(options, ...TRANSFER, "exclude", "compression", "portable", "preventClose");
    const { compression, portable } = options;
    const exclude = several("exclude", options.exclude);
    const route = this.#tarRoute({ ...fileRequest(path, options), exclude, compression, portable });
    return exportInto(this.client, new Call(options), route, into, options);
  }

  /** Unpacks a tar (plain, gzip or zstd) or a zip into a folder: all of it, or nothing. */
  async importTar(
    path: Path,
    source: Exclude<Content, string>,
    options: ImportOptions = {},
  ): Promise<TransferReport> {
    known(
      options,
      ...TRANSFER,
      "exclude",
      "maxMembers",
      "maxBytes",
      "replace",
      "keepOwners",
      "rules",
      "sync",
    );
    const route = this.#tarRoute({
      ...fileRequest(path, options),
      exclude: several("exclude", options.exclude),
      max_members: options.maxMembers,
      max_bytes: options.maxBytes,
      replace: options.replace,
      keep_owners: options.keepOwners,
      rules: options.rules,
      sync: options.sync,
    });
    return transferReport(
      await sendContent(this.client, new Call(options), { method: "PUT", route }, source),
    );
  }

  /** A hash of all that an export of the folder would hold, except times. */
  async fingerprint(
    ...args: Leading<Path, AccessOptions & Excluding & { path?: Path }>
  ): Promise<string> {
    const options = gather<AccessOptions & Excluding & { path?: Path }>(args, ["path"]);
    const { path = ".", exclude } = known(options, ...ACCESS, "path", "exclude");
    const request = { ...fileRequest(path, options), exclude: several("exclude", exclude) };
    return this.#change<string, Wire["FingerprintFolder"]>(
      "fingerprint",
      request,
      Call.of(options),
    );
  }

  /** Watches a folder or a file. Every change after this resolves is reported. */
  async watch(...args: Leading<Path, WatchOptions>): Promise<Watch> {
    const options = known(
      gather<WatchOptions>(args, ["path"]),
      ...ACCESS,
      "path",
      "recursive",
      "cursor",
    );
    const { path = ".", recursive = true, cursor } = options;
    const request = { ...fileRequest(path, options), recursive, cursor };
    return Watch.start(this.client, this.root, request, options);
  }

  /** Opens a file with r, w, a or x, and b or t, as a web stream. A writer commits at its close. */
  open(path: Path, options?: OpenOptions): Promise<FileReader<string>>;
  open(path: Path, mode: "r" | "rt", options?: OpenOptions): Promise<FileReader<string>>;
  open(path: Path, mode: "rb", options?: OpenOptions): Promise<FileReader>;
  open(path: Path, mode: WriteMode, options?: OpenOptions): Promise<FileWriter>;
  async open(path: Path, ...args: unknown[]): Promise<unknown> {
    const options = gather<OpenOptions & { mode?: string }>(args, ["mode"]);
    const [, action, form] = /^([rwax])([bt]?)$/.exec(options.mode ?? "r") ?? [];
    if (!action)
      throw new InvalidArgument(`mode must be r, w, a or x, with b or t, not ${options.mode}`);
    const writing = action === "r" ? [] : ([...COMMIT, "size", "permissions"] as const);
    known(options, ...TRANSFER, ...writing, ...(form === "b" ? [] : TEXT), "ifVersion", "mode");
    // Refuses a wrong encoding before anything is open.
    decoder(options);
    const closer = new AbortController();
    const call = new Call(options, [closer.signal]);
    if (action === "r") {
      const request = { ...fileRequest(path, options), if_version: options.ifVersion };
      const download = await Download.open(this.client, call, this.root, request);
      return new FileReader(download, closer, form === "b" ? undefined : options);
    }
    if (action === "x" && (options.overwrite ??= "never") !== "never") {
      throw new InvalidArgument('mode "x" never overwrites');
    }
    const request = writeRequest(path, {
      ...options,
      mode: options.permissions,
      append: action === "a",
    });
    return new FileWriter(
      await Upload.begin(this.client, call, this.root, request),
      closer,
      options,
    );
  }
}
