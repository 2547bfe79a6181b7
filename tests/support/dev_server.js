// What the tests of ports run in a sandbox: node dev_server.js PORT ADDRESS
const crypto = require("crypto");
const http = require("http");

const server = http.createServer((request, response) => {
  const { method, url, headers, socket } = request;
  if (url === "/echo") {
    request.pipe(response);
  } else if (url === "/moved") {
    response.writeHead(302, { location: `http://${headers.host}/new` }).end();
  } else if (url === "/broken") {
    response.write("half", () => socket.destroy());
  } else if (url === "/hang-up") {
    socket.destroy();
  } else {
    response.setHeader("set-cookie", "own=1");
    response.end(JSON.stringify({ method, url, headers, connection: socket.remotePort }));
  }
});

// A WebSocket that answers one short text message in capitals.
server.on("upgrade", ({ headers }, socket) => {
  const key = headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(key).digest("base64");
  socket.write(
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" +
      `Sec-WebSocket-Accept: ${accept}\r\n\r\n`,
  );
  socket.on("error", () => {});
  socket.once("data", (frame) => {
    const text = frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]);
    socket.write(Buffer.from([0x81, text.length, ...Buffer.from(`${text}`.toUpperCase())]));
  });
});

server.listen(process.argv[2], process.argv[3], () => require("fs").writeFileSync("/tmp/up", ""));
