// The site of `internet.py` that speaks HTTP/1.1, HTTP/2 and WebSocket. It runs until standard
// input ends. Each request is logged, and most paths echo its Authorization header in some way.
const crypto = require("crypto");
const fs = require("fs");
const http = require("http");
const http2 = require("http2");
const tls = require("tls");
const zlib = require("zlib");

const folder = process.argv[2];
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const identity = { cert: read("site.pem"), key: read("site.key") };
const ENCODERS = { gzip: zlib.createGzip, deflate: zlib.createDeflate, br: zlib.createBrotliCompress };
let remembered = "";
let goOn = () => {};

function note(request, body = "") {
  const { url, headers, httpVersion: version, socket } = request;
  const host = headers[":authority"] ?? headers.host;
  const seen = { host, url, headers, version, body, address: socket.localAddress.slice(7) };
  fs.appendFileSync(`${folder}/requests`, JSON.stringify(seen) + "\n");
}

async function answer(request, reply) {
  let body = "";
  for await (const piece of request) body += piece;
  note(request, body);
  const { pathname, searchParams: query } = new URL(request.url, "http://site");
  const key = request.headers.authorization ?? "";
  const coding = query.get("coding");
  if (coding) reply.setHeader("content-encoding", coding);
  const out = ENCODERS[coding]?.() ?? reply;
  if (out !== reply) out.pipe(reply);
  const send = (text) => new Promise((done) => out.write(text, () => (out.flush ?? setImmediate).call(out, done)));

  switch (pathname) {
    case "/everywhere":
      if (request.httpVersionMajor === 1) reply.statusMessage = key;
      reply.setHeader("x-echo", key);
      reply.setHeader("trailer", "x-last");
      for (const letter of `${key} ${encodeURIComponent(key)}\n`) await send(letter);
      reply.addTrailers({ "x-last": key });
      return out.end();
    case "/stream":
      await Promise.all([new Promise((done) => (goOn = done)), send(`first ${key.slice(0, -3)}`)]);
      return out.end(`${key.slice(-3)} last`);
    case "/go-on":
      goOn();
      return out.end();
    case "/cut":
      await send("half");
      return reply.destroy(new Error("cut"));
    case "/redirect":
      return reply.writeHead(302, { location: query.get("to") }).end();
    case "/remember":
      remembered = key;
      return out.end();
    case "/recall":
      return out.end(remembered);
    default:
      return out.end(key);
  }
}

function frame(first, text) {
  const payload = Buffer.from(text);
  const head = Buffer.from([first, 127, 0, 0, 0, 0, 0, 0, 0, 0]);
  head.writeUInt32BE(payload.length, 6);
  return Buffer.concat([payload.length < 126 ? Buffer.from([first, payload.length]) : head, payload]);
}

// Sends the key whole, in fragments around a ping, and in a long frame. Then it echoes one message.
function upgrade(request, socket) {
  note(request);
  const key = request.headers.authorization ?? "";
  const challenge = `${request.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = crypto.createHash("sha1").update(challenge).digest("base64");
  const head = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"];
  socket.write([...head, `Sec-WebSocket-Accept: ${accept}`, "", ""].join("\r\n"));
  const fragments = [frame(0x01, key.slice(0, -4)), frame(0x89, key), frame(0x80, key.slice(-4))];
  socket.write(Buffer.concat([frame(0x81, key), ...fragments, frame(0x81, key.padStart(2 ** 20 + 4))]));
  socket.on("error", () => {});
  socket.once("data", (data) => {
    const text = data.subarray(6).map((byte, index) => byte ^ data[2 + (index % 4)]);
    socket.end(Buffer.concat([frame(0x81, text), frame(0x88, "")]));
  });
}

const serve = (request, reply) => answer(request, reply).catch(() => reply.destroy());
const servers = {
  8443: http2.createSecureServer({ ...identity, allowHTTP1: true }, serve).on("upgrade", upgrade),
  8080: http.createServer(serve).on("upgrade", upgrade),
  // As mail servers do, it speaks first.
  993: tls.createServer(identity, (socket) => socket.on("error", () => {}).end("* OK\n")),
};
const listening = Object.entries(servers).map(
  ([port, server]) => new Promise((done) => server.listen(Number(port), done)),
);
Promise.all(listening).then(() => console.log("ready"));
process.stdin.on("end", process.exit).resume();
