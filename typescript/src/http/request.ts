/** Sending one request. A body that is stopped is left unfinished, so it can never be committed. */

import { InvalidArgument, LimitExceeded } from "../errors.js";
import { LONE_SURROGATE } from "../paths.js";
import { type Call, Fault, kindOf } from "./call.js";
import type { Connection, KeepWaiting } from "./connection.js";
import type { Endpoint } from "./endpoint.js";
import { Reply } from "./reply.js";

const MAX_JSON_BYTES = 8 << 20;
/** The server also says that it is at work while the end of a body is stuck on the way. */
export const AFTER_A_LARGE_BODY = 10;

/** Each piece is good only until the next is asked for. */
export type Pieces = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

export interface Body {
  pieces(): Pieces;
  /** Whether `pieces` may be called again, after a broken connection. */
  repeatable: boolean;
  length?: number;
  /** These two place its bytes in the whole transfer, for the progress callback. */
  done?: number;
  total?: number | null;
}

export interface Request {
  method: "GET" | "POST" | "PUT" | "PATCH" | "DELETE";
  /** Below `/api/v1`, with its query. */
  route: string;
  json?: string;
  body?: Body;
  /** For how many further timeouts to await the reply while the server says that it is at work. */
  patience?: number;
}

/** The operation that a request starts. */
export interface Tracked {
  /** Starts the clock of the request's age, and gives the id. */
  begin(): string;
  isSentWhole: boolean;
  isRunning: KeepWaiting;
}

function escaped(text: string): string {
  if (LONE_SURROGATE.test(text)) {
    throw new InvalidArgument(`${JSON.stringify(text)} holds half of a character`);
  }
  return encodeURIComponent(text);
}

/** An id, escaped so that it stays one segment of a path. */
export function segment(id: string): string {
  if (typeof id !== "string") throw new TypeError(`expected an id or a name, not ${typeof id}`);
  return escaped(id || " ").replaceAll(".", "%2E");
}

export function query<Fields extends object>(route: string, fields: Fields): string {
  const pairs = [];
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values as string | null].flat()) {
      if (value != null) pairs.push(`${name}=${escaped(String(value))}`);
    }
  }
  return `${route}?${pairs.join("&")}`;
}

export function get(route: string): Request {
  return { method: "GET", route };
}

export function toJson(fields: object): string {
  const given = Object.entries(fields).filter(([, value]) => value !== null);
  const json = JSON.stringify(Object.fromEntries(given), (name, value: unknown) => {
    // JSON would turn these into null, and so drop the option in silence.
    if (typeof value === "number" && !Number.isFinite(value)) {
      throw new InvalidArgument(`${name} must be a finite number, not ${value}`);
    }
    return typeof value === "bigint" ? `\0\0${value}` : value;
  });
  return json.replace(/"modified_ns":"\\u0000\\u0000(-?\d+)"/, '"modified_ns":$1');
}

export function post<Fields extends object>(
  route: string,
  fields?: Fields,
  method: Request["method"] = "POST",
): Request {
  const json = fields && toJson(fields);
  const length = Buffer.byteLength(json ?? "");
  if (length > MAX_JSON_BYTES) {
    throw new LimitExceeded(`the request has ${length} bytes; the limit is ${MAX_JSON_BYTES}`);
  }
  return { method, route, json };
}

export function* slices(data: Uint8Array, size: number): Generator<Uint8Array> {
  for (let at = 0; at < data.length; at += size) yield data.subarray(at, at + size);
}

export function bodyOf(call: Call, data: Uint8Array): Body {
  const { length } = data;
  return { pieces: () => slices(data, call.pieceBytes), repeatable: true, length, total: length };
}

async function sendBody(call: Call, connection: Connection, head: string, body: Body) {
  const { length, done = 0, total = null } = body;
  let sent = 0;
  if (length === undefined) {
    await connection.send(call, `${head}transfer-encoding: chunked\r\n\r\n`);
    for await (const whole of body.pieces()) {
      for (const piece of slices(whole, call.pieceBytes)) {
        await connection.send(call, `${piece.length.toString(16)}\r\n`, piece, "\r\n");
        await call.report((sent += piece.length), total);
      }
    }
    call.check();
    return connection.post("0\r\n\r\n");
  }
  head += `content-length: ${length}\r\n\r\n`;
  for await (const piece of length === 0 ? [new Uint8Array()] : body.pieces()) {
    sent += piece.length;
    // The last piece is reported first, while an error from the callback can still stop it.
    if (sent < length) await connection.send(call, head, piece);
    await call.report(done + sent, total);
    if (sent === length) return connection.post(head, piece);
    head = "";
  }
}

/** Sends `request` once, and reads the head of a successful reply. */
export async function send(
  endpoint: Endpoint,
  call: Call,
  request: Request,
  operation?: Tracked,
): Promise<Reply> {
  try {
    call.check();
  } catch (reason) {
    throw new Fault("final", reason);
  }
  const { method, route, json, body } = request;
  const connection = await endpoint.take(call, body?.repeatable === false);
  let head = `${method} ${endpoint.prefix}/api/v1${route} HTTP/1.1\r\n${connection.headers}`;
  if (operation) head += `sandbank-operation: ${operation.begin()}\r\n`;
  try {
    if (body) {
      await sendBody(call, connection, head, body).catch(async (fault: unknown) => {
        if (kindOf(fault) !== "broken") throw fault;
        // The server may have said why it stopped listening.
        const early = Reply.receive(call, connection, () => {});
        const answer: unknown = await early.catch((refusal: unknown) => refusal);
        throw kindOf(answer) === "final" ? answer : fault;
      });
    } else {
      if (json) head += "content-type: application/json\r\n";
      if (method !== "GET") head += `content-length: ${Buffer.byteLength(json ?? "")}\r\n`;
      connection.post(`${head}\r\n${json ?? ""}`);
    }
  } catch (fault) {
    connection.close();
    throw fault;
  }
  if (operation) operation.isSentWhole = true;
  let patience = request.patience ?? (body ? 0 : Infinity);
  const keepWaiting = async () => patience-- > 0 && !!(await operation?.isRunning());
  let isReleased = false;
  const release = () => ((isReleased = true), endpoint.release(connection));
  try {
    return await Reply.receive(call, connection, release, keepWaiting);
  } catch (fault) {
    if (!isReleased) connection.close();
    throw fault;
  }
}
