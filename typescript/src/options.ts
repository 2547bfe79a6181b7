/** The options that many calls share, and how arguments are checked. */

import { InvalidArgument } from "./errors.js";
import { type Path, toWire } from "./paths.js";

/** What every call takes. */
export interface CallOptions {
  /** Stops the call, which rejects with the signal's reason only once its work has stopped. */
  signal?: AbortSignal;
}

/** Which server to use. With no URL, a private one is started on this machine. */
export interface ServerOptions {
  /** The default is SANDBANK_URL. */
  url?: string | URL;
  /** The default is SANDBANK_API_KEY. */
  apiKey?: string;
  /** Certificates to trust for an https URL, in PEM. The default is SANDBANK_CA_FILE. */
  caFile?: string;
}

/** What every file call takes. */
export interface AccessOptions extends CallOptions {
  /** Whose access the kernel checks. The default is the sandbox's user. */
  user?: string;
  /** If any root is named, the path must be under one once links are followed. */
  roots?: Iterable<Path>;
  /** Roots under which nothing may be changed. */
  readOnlyRoots?: Iterable<Path>;
  /** Pass permission checks as root does. What the call makes still belongs to `user`. */
  privileged?: boolean;
}

/** Called with the bytes done, and the total or null. */
export type Progress = (done: number, total: number | null) => unknown;

/** What every transfer takes. */
export interface PaceOptions extends CallOptions {
  /** Seconds without progress. The default is 60, and null waits forever. */
  timeout?: number | null;
  chunkSize?: number;
  progress?: Progress;
}

/** What every transfer of files takes. */
export interface TransferOptions extends AccessOptions, PaceOptions {}

/** Bytes, or text like "2 GiB". */
export type Size = number | string;

/** An argument that may be left out, and then the options, which may also hold it by its name. */
export type Leading<A, O> = [options?: O] | [first: A | null | undefined, options?: O];
export type LeadingTwo<A, B, O> =
  Leading<A, O> | [first: A | null | undefined, second: B | null | undefined, options?: O];

export const SERVER = ["url", "apiKey", "caFile"] as const;
export const ACCESS = ["user", "roots", "readOnlyRoots", "privileged"] as const;
export const PACE = ["timeout", "chunkSize", "progress"] as const;
export const TRANSFER = [...ACCESS, ...PACE] as const;

/** Refuses any field but these, so that none is ignored. */
export function only<O extends object>(options: O, names: readonly string[]): O {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw new TypeError("the options must be an object");
  }
  for (const name of Object.keys(options)) {
    if (!names.includes(name)) {
      throw new TypeError(`unknown option "${name}"; expected one of ${names.join(", ")}`);
    }
  }
  return options;
}

/** Refuses any option but these and `signal`. */
export function known<O extends CallOptions>(options: O, ...names: (keyof O & string)[]): O {
  return only(options, [...names, "signal"]);
}

function isOptions(value: unknown): value is object {
  if (typeof value !== "object" || value === null || Symbol.iterator in value) return false;
  if (value instanceof URL) return false;
  // These mark the sandboxes, snapshots, steps and results that calls take as arguments.
  return !("id" in value || "before" in value);
}

/** Gathers the arguments that may be left out, under the names in `leading`, with the options. */
export function gather<O extends object>(
  args: readonly unknown[],
  leading: (keyof O & string)[],
): O {
  const given = [...args];
  while (given.length > 0 && given.at(-1) === undefined) given.pop();
  const options: Record<string, unknown> = isOptions(given.at(-1)) ? { ...given.pop()! } : {};
  for (const [at, value] of given.entries()) {
    const name = leading[at];
    if (name === undefined) throw new TypeError("the options must be an object, and come last");
    if (value == null) continue;
    if (options[name] != null) throw new TypeError(`${name} is given twice`);
    options[name] = value;
  }
  return options as O;
}

/** Refuses a lone string, each letter of which would count as a value. */
export function several<T>(name: string, values: Iterable<T> | null | undefined): T[] {
  if (typeof values === "string" || values instanceof Uint8Array) {
    throw new TypeError(`${name} takes a list; write ${name}: [${JSON.stringify(values)}]`);
  }
  return [...(values ?? [])];
}

/** Refuses a Map or a list, which would count as empty or be named by numbers. */
export function entries<T>(name: string, table: Record<string, T> | undefined): [string, T][] {
  if (table != null && (typeof table !== "object" || Symbol.iterator in table)) {
    throw new TypeError(`${name} takes a plain object`);
  }
  return Object.entries(table ?? {});
}

export function mapValues<T, U = T>(
  name: string,
  table: Record<string, T> | undefined,
  change = (value: T) => value as unknown as U,
): Record<string, U> {
  return Object.fromEntries(entries(name, table).map(([key, value]) => [key, change(value)]));
}

export interface FileRequest {
  path: string;
  user?: string;
  privileged?: boolean;
  roots?: string[];
  read_only_roots?: string[];
}

export function fileRequest(path: Path, options: AccessOptions): FileRequest {
  const { user, privileged, roots, readOnlyRoots } = options;
  return {
    path: toWire(path),
    user,
    privileged,
    roots: several("roots", roots).map(toWire),
    read_only_roots: several("readOnlyRoots", readOnlyRoots).map(toWire),
  };
}

export function parseSize(size: Size | undefined): number | undefined {
  if (typeof size !== "string") return size;
  const [, amount, unit = " ", binary] =
    /^(\d+\.?\d*|\.\d+) *(?:([kmgtp])(i)?)?b?$/.exec(size.trim().toLowerCase()) ?? [];
  if (amount === undefined) {
    throw new InvalidArgument(`"${size}" is not a size; write it like "512MB" or "2 GiB"`);
  }
  return Math.floor(Number(amount) * (binary ? 1024 : 1000) ** " kmgtp".indexOf(unit));
}

/** Adds fields that printing, spreading and `JSON.stringify` pass over. */
export function withHidden<T extends object, H extends object>(shown: T, hidden: H): T & H {
  for (const [name, value] of Object.entries(hidden)) {
    Object.defineProperty(shown, name, { value, enumerable: false, writable: true });
  }
  return shown as T & H;
}
