// A reply over a WebSocket. All tabs share six connections to a server, and these do not count.

const WHOLE = 1000;

/** As `fetch` does for a GET. */
export function fetchLive(url, token, signal) {
  signal?.throwIfAborted();
  const address = new URL(url, location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const key = btoa(token).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  const socket = new WebSocket(address, ["sandbank-reply", `key.${key}`]);
  socket.binaryType = "arraybuffer";

  return new Promise((resolve, reject) => {
    let pieces;
    function end(error) {
      signal?.removeEventListener("abort", abort);
      socket.onmessage = socket.onclose = null;
      socket.close();
      if (error) pieces.error(error);
      else pieces.close();
      reject(error);
    }
    const abort = () => end(signal.reason);
    const arrived = new ReadableStream({ start: (it) => (pieces = it), cancel: () => end(true) });
    // The server sends more only as these are read.
    const acknowledge = new TransformStream({
      transform(piece, next) {
        if (socket.readyState === WebSocket.OPEN) socket.send("");
        next.enqueue(piece);
      },
    });
    socket.onmessage = ({ data }) => {
      if (typeof data !== "string") pieces.enqueue(new Uint8Array(data));
      else resolve(new Response(arrived.pipeThrough(acknowledge), { status: Number(data) }));
    };
    socket.onclose = ({ code }) => end(code !== WHOLE && new Error("the connection broke"));
    signal?.addEventListener("abort", abort);
  });
}
