/** Buckets to show as folders. The server holds their keys, which never enter a sandbox. */

import { readFile } from "node:fs/promises";

import { InvalidArgument } from "./errors.js";
import { errnoOf } from "./failures.js";
import { type Leading, type LeadingTwo, type Size, gather, only, parseSize } from "./options.js";
import { type Path, fromWire, optionalFromWire, toWire } from "./paths.js";
import type { Wire } from "./wire.js";

/** What all kinds of mount take. */
export interface MountOptions {
  /** The default is true. */
  readOnly?: boolean;
  /** A profile in the server's config, which gives the keys and the endpoint. */
  profile?: string;
  /** Seconds within which others' changes to the bucket show. */
  refresh?: number;
  /** Room on the server's disk for reads and pending uploads. */
  cacheSize?: Size;
}

export interface S3MountOptions extends MountOptions {
  bucket?: string;
  prefix?: string;
  endpointUrl?: string;
  region?: string;
  accessKeyId?: string;
  secretAccessKey?: string;
  sessionToken?: string;
  /** Any but "AWS" needs an endpoint, and gives `forcePathStyle` that provider's default. */
  s3Provider?: string;
  /** Name the bucket in the path and not the host. The default with an `endpointUrl`. */
  forcePathStyle?: boolean;
  requesterPays?: boolean;
}

export interface R2MountOptions extends MountOptions {
  bucket?: string;
  accountId?: string;
  prefix?: string;
  /** The URL of the S3 API, in place of the account's own. */
  customDomain?: string;
  accessKeyId?: string;
  secretAccessKey?: string;
}

export interface GCSMountOptions extends MountOptions {
  bucket?: string;
  prefix?: string;
  endpointUrl?: string;
  region?: string;
  accessId?: string;
  secretAccessKey?: string;
  /** A file on this machine, which is read at each mount. */
  serviceAccountFile?: string;
  /** The JSON that such a file holds. */
  serviceAccountCredentials?: string;
  accessToken?: string;
}

export interface AzureBlobMountOptions extends MountOptions {
  /** A profile may give it instead. */
  account?: string;
  container?: string;
  prefix?: string;
  endpoint?: string;
  accountKey?: string;
  sasToken?: string;
  /** A managed identity of the server's machine, which only a profile can allow. */
  identityClientId?: string;
}

export interface BoxMountOptions extends MountOptions {
  /** Below the root folder. */
  path?: string;
  rootFolderId?: string;
  endpointUrl?: string;
  /** Whom an app signs in as. */
  boxSubType?: "user" | "enterprise";
  impersonate?: string;
  ownedBy?: string;
  clientId?: string;
  clientSecret?: string;
  accessToken?: string;
  /** The JSON of an OAuth token, with its refresh token. */
  token?: string;
  /** An app's settings, in a file on this machine, which is read at each mount. */
  boxConfigFile?: string;
  /** The JSON that such a file holds. */
  configCredentials?: string;
}

type Source<Kind> = Extract<Wire["MountSource"], { kind: Kind }>;
type Camel<Name> = Name extends `${infer A}_${infer B}` ? `${A}${Capitalize<Camel<B>>}` : Name;

/** By rclone's names. */
const PATH_STYLE = ["Ceph", "Cloudflare", "Minio", "Other", "Rclone", "SeaweedFS"];
const HOST_STYLE = [
  "Alibaba",
  "DigitalOcean",
  "HuaweiOBS",
  "Linode",
  "Scaleway",
  "TencentCOS",
  "Wasabi",
];

function pathStyleOf({ s3Provider = "AWS", endpointUrl, profile }: S3MountOptions) {
  const among = (names: string[]) =>
    names.some((name) => name.toLowerCase() === s3Provider.trim().toLowerCase());
  if (among(["AWS"])) return undefined;
  if (!among([...PATH_STYLE, ...HOST_STYLE])) {
    throw new InvalidArgument(
      `s3Provider must be one of AWS, ${[...PATH_STYLE, ...HOST_STYLE].join(", ")}`,
    );
  }
  if (!endpointUrl && !profile) {
    throw new InvalidArgument(`${s3Provider} needs an endpointUrl, or a profile that has one`);
  }
  return among(PATH_STYLE);
}

/** The file goes unnamed in an error, since people put the key itself where its path belongs. */
async function keyIn(option: string, file: string | undefined, key: string | undefined) {
  if (file == null) return key;
  if (key != null) throw new InvalidArgument(`give either ${option} or what it holds, not both`);
  const bytes = await readFile(file).catch((error: unknown) => {
    throw new InvalidArgument(`cannot read ${option}: ${errnoOf(error) ?? "it is no path"}`);
  });
  return new TextDecoder(bytes[0] === 0xff ? "utf-16le" : "utf-8").decode(bytes);
}

/** What all kinds of mount share. Printing one shows no key. */
export abstract class Mount {
  readonly #shared: MountOptions;
  readonly #source: Record<string, unknown>;

  /** @internal `sent` are fields of the API's source, and `others` what the subclass resolves. */
  protected constructor(
    kind: string,
    options: MountOptions,
    sent: string[],
    others: string[] = [],
  ) {
    only(options, [...sent, ...others, "readOnly", "profile", "refresh", "cacheSize"]);
    this.#shared = options;
    this.#source = { kind };
    for (const [name, value] of Object.entries(options)) {
      if (!sent.includes(name) || value == null) continue;
      this.#source[name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`)] = value;
    }
  }

  /** @internal The fields that are found anew at each mount. */
  protected resolved: () => object | Promise<object> = () => ({});

  /** @internal */
  static async request(path: Path, mount: Mount): Promise<Wire["Mount"]> {
    if (!(mount instanceof Mount)) {
      throw new TypeError(
        "a mount must be an S3Mount, R2Mount, GCSMount, AzureBlobMount or BoxMount",
      );
    }
    const { readOnly, profile, refresh, cacheSize } = mount.#shared;
    const source = { ...mount.#source, ...(await mount.resolved()) } as Wire["MountSource"];
    return {
      path: toWire(path),
      source,
      profile,
      refresh,
      read_only: readOnly,
      cache_size: parseSize(cacheSize),
    };
  }
}

/** Checks these names against the API's description. */
function fieldsOf<Kind>(...names: Camel<keyof Source<Kind>>[]): string[] {
  return names as string[];
}

/** Amazon S3, or any store with its API. With no keys and no profile, it is anonymous. */
export class S3Mount extends Mount {
  constructor(...args: LeadingTwo<string, string, S3MountOptions>) {
    const options = gather<S3MountOptions>(args, ["bucket", "prefix"]);
    const sent = fieldsOf<"s3">(
      "bucket",
      "prefix",
      "endpointUrl",
      "region",
      "accessKeyId",
      "secretAccessKey",
      "sessionToken",
      "requesterPays",
    );
    super("s3", options, sent, ["s3Provider", "forcePathStyle"]);
    const usual = pathStyleOf(options);
    this.resolved = () => ({ force_path_style: options.forcePathStyle ?? usual });
  }
}

/** Cloudflare R2. */
export class R2Mount extends Mount {
  constructor(...args: LeadingTwo<string, string, R2MountOptions>) {
    const sent = fieldsOf<"r2">(
      "bucket",
      "accountId",
      "prefix",
      "customDomain",
      "accessKeyId",
      "secretAccessKey",
    );
    super("r2", gather<R2MountOptions>(args, ["bucket", "accountId"]), sent);
  }
}

/** Google Cloud Storage, with HMAC keys, a service account or a token. */
export class GCSMount extends Mount {
  constructor(...args: LeadingTwo<string, string, GCSMountOptions>) {
    const options = gather<GCSMountOptions>(args, ["bucket", "prefix"]);
    const sent = fieldsOf<"gcs">(
      "bucket",
      "prefix",
      "endpointUrl",
      "region",
      "accessId",
      "secretAccessKey",
      "accessToken",
    );
    super("gcs", options, sent, ["serviceAccountFile", "serviceAccountCredentials"]);
    const { serviceAccountFile: file, serviceAccountCredentials: key } = options;
    this.resolved = async () => ({
      service_account_credentials: await keyIn("serviceAccountFile", file, key),
    });
  }
}

/** Azure Blob Storage, with the account's key or a shared access signature. */
export class AzureBlobMount extends Mount {
  constructor(...args: LeadingTwo<string, string, AzureBlobMountOptions>) {
    const sent = fieldsOf<"azure_blob">(
      "account",
      "container",
      "prefix",
      "endpoint",
      "accountKey",
      "sasToken",
      "identityClientId",
    );
    super("azure_blob", gather<AzureBlobMountOptions>(args, ["account", "container"]), sent);
  }
}

/** A folder in Box. */
export class BoxMount extends Mount {
  constructor(...args: Leading<string, BoxMountOptions>) {
    const options = gather<BoxMountOptions>(args, ["path"]);
    const sent = fieldsOf<"box">(
      "path",
      "rootFolderId",
      "endpointUrl",
      "boxSubType",
      "impersonate",
      "ownedBy",
      "clientId",
      "clientSecret",
      "accessToken",
      "token",
    );
    super("box", options, sent, ["boxConfigFile", "configCredentials"]);
    const { boxConfigFile: file, configCredentials: key } = options;
    this.resolved = async () => ({ config_credentials: await keyIn("boxConfigFile", file, key) });
  }
}

export interface PendingChange {
  path: string;
  /** Why the last try to upload it failed. */
  error: string | null;
}

/** Another writer changed the object at `path` first. It keeps that writer's content. */
export interface MountConflict {
  path: string;
  /** Where the sandbox's content is. Null if the sandbox had removed or moved the file. */
  keptAs: string | null;
}

export interface MountInfo {
  path: string;
  url: string;
  profile: string | null;
  readOnly: boolean;
  refresh: number;
  cacheSize: number;
  /** The changes that are not in the bucket yet. */
  pendingCount: number;
  pendingBytes: number;
  /** The first 1,000 of them, those with an error first. */
  pending: PendingChange[];
  /** Those that no flush has reported yet. */
  conflicts: MountConflict[];
}

export function mountInfo(reply: Wire["MountInfo"]): MountInfo {
  return {
    path: fromWire(reply.path),
    url: reply.url,
    profile: reply.profile ?? null,
    readOnly: reply.read_only,
    refresh: reply.refresh,
    cacheSize: reply.cache_size,
    pendingCount: reply.pending_count,
    pendingBytes: reply.pending_bytes,
    pending: reply.pending.map(({ path, error = null }) => ({ path: fromWire(path), error })),
    conflicts: reply.conflicts.map((one) => ({
      path: fromWire(one.path),
      keptAs: optionalFromWire(one.kept_as),
    })),
  };
}
