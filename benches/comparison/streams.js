// Both ends of the stream workloads: a stand-in apiserver, and clients that hold streams open.
//   node streams.js FOLDER PORT serve EVENT_SECONDS
//   node streams.js FOLDER PORT watch|hold|echo COUNT SECONDS
//   node streams.js FOLDER PORT bulk GIB
// A client prints 0 once its streams are open. After a line on its input it works, prints the units of work
// that it did, and holds its streams until its input ends.
// @ts-check
'use strict';
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const { setTimeout: sleep } = require('node:timers/promises');
const tls = require('node:tls');
const zlib = require('node:zlib');

/** @typedef {() => Promise<number>} Work */

const [folder, portText, command, ...numbers] = process.argv.slice(2);
const port = Number(portText);
/** @type {(name: string) => Buffer} */
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const secureContext = tls.createSecureContext({ ca: read('ca.crt') });
const TOKEN = 'Bearer bench';
const PATIENCE_MS = 300_000;
const PROTOCOL = 'Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: v4.channel.k8s.io\r\n';

/**
 * Sends every watch a 1 KiB event each `eventSeconds`, and echoes what an exec sends.
 * @param {number} eventSeconds
 * @returns {void}
 */
function serve(eventSeconds) {
  /** @type {Set<http2.Http2ServerResponse>} */
  const watches = new Set();
  const data = { k: 'x'.repeat(900) };
  let version = 1000;
  setInterval(() => {
    const metadata = { name: 'a', resourceVersion: `${++version}` };
    const event = JSON.stringify({ type: 'MODIFIED', object: { kind: 'ConfigMap', apiVersion: 'v1', metadata, data } });
    for (const response of watches) response.write(`${event}\n`);
  }, eventSeconds * 1000);

  // The cipher is the one that a Go apiserver chooses.
  const identity = { key: read('server.key'), cert: read('server.crt'), ciphers: 'TLS_AES_128_GCM_SHA256' };
  const server = http2.createSecureServer({ ...identity, allowHTTP1: true, settings: { maxConcurrentStreams: 100 } });
  server.on('request', (request, response) => {
    response.writeHead(200, { 'content-type': 'application/json' });
    if (!request.url.includes('watch=')) return void response.end('{}');
    watches.add(response.on('close', () => watches.delete(response)));
    // An empty write sends the headers now, over both HTTP versions.
    response.write('');
  });
  server.on('upgrade', (_, /** @type {tls.TLSSocket} */ socket) => {
    socket.on('error', () => socket.destroy()).setNoDelay();
    socket.write(`HTTP/1.1 101 Switching Protocols\r\n${PROTOCOL}\r\n`);
    socket.pipe(socket);
  });
  server.listen({ port, host: '127.0.0.1', backlog: 4096 });
}

/** @type {Record<string, (...numbers: number[]) => Promise<Work>>} */
const clients = {
  // Twenty watches a connection, as a controller has.
  async watch(count, seconds) {
    const headers = { ':path': '/api/v1/configmaps?watch=true&resourceVersion=1000', authorization: TOKEN };
    let events = 0;
    /** @type {Promise<unknown>[]} */
    const firstEvents = [];
    await inBatches(Math.ceil(count / 20), 4, async () => {
      const session = http2.connect(`https://127.0.0.1:${port}`, { secureContext });
      await inBatches(20, 20, async () => {
        const stream = session.request(headers).on('close', () => fail('a watch ended'));
        stream.on('data', (chunk) => {
          for (let at = 0; (at = chunk.indexOf('\n', at) + 1); ) events++;
        });
        firstEvents.push(once(stream, 'data'));
        const [response] = await once(stream, 'response');
        if (response[':status'] !== 200) fail(`a watch got ${response[':status']}`);
      });
    });
    await Promise.all(firstEvents);
    return async () => {
      const before = events;
      await sleep(seconds * 1000);
      return events - before || fail('no event came');
    };
  },

  // Each has carried a screenful, so that a proxy has had to find buffers for it.
  async hold(count, seconds) {
    const screenful = dataFrames(1, 20_000);
    for (const socket of await inBatches(count, 20, openExec)) await roundTrip(socket, screenful);
    return () => sleep(seconds * 1000, count);
  },

  async echo(count, seconds) {
    const sockets = await inBatches(count, 20, openExec);
    const keystroke = dataFrames(1, 64);
    return async () => {
      const end = Date.now() + seconds * 1000;
      let trips = 0;
      await Promise.all(
        sockets.map(async (socket) => {
          for (; Date.now() < end; trips++) await roundTrip(socket, keystroke);
        }),
      );
      return trips;
    };
  },

  // Both directions count.
  async bulk(gib) {
    const socket = await openExec();
    const block = dataFrames(512, 32 << 10);
    return async () => {
      let moved = 0;
      for (; moved < gib; moved += (2 * block.length) / 2 ** 30) await roundTrip(socket, block);
      return moved;
    };
  },
};

/**
 * An exec over SPDY with its error stream open, so that a proxy that follows frames has to.
 * @returns {Promise<tls.TLSSocket>}
 */
async function openExec() {
  const socket = tls.connect({ host: '127.0.0.1', port, secureContext, ALPNProtocols: ['http/1.1'] }).setNoDelay();
  socket.write(
    'POST /api/v1/namespaces/default/pods/box/exec?command=cat&stdin=true&stdout=true HTTP/1.1\r\n' +
      `Host: localhost\r\nAuthorization: ${TOKEN}\r\n${PROTOCOL}Content-Length: 0\r\n\r\n`,
  );
  const [head] = await once(socket, 'data');
  if (!`${head}`.startsWith('HTTP/1.1 101')) fail(`an exec got ${head}`);
  await roundTrip(socket, OPEN_ERROR_STREAM);
  return socket.on('end', () => fail('an exec ended'));
}

/** SYN_STREAM for stream 1, with the one header `streamtype: error`. */
const OPEN_ERROR_STREAM = (() => {
  const headers = '\0\0\0\x01\0\0\0\x0astreamtype\0\0\0\x05error';
  const block = zlib.deflateSync(headers, { finishFlush: zlib.constants.Z_SYNC_FLUSH });
  return Buffer.from([0x80, 3, 0, 1, 0, 0, 0, 10 + block.length, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, ...block]);
})();

/**
 * SPDY data frames on stream 3, each of `size` bytes with its head.
 * @param {number} count
 * @param {number} size
 * @returns {Buffer}
 */
function dataFrames(count, size) {
  const frame = Buffer.alloc(size);
  frame.writeUInt32BE(3, 0);
  frame.writeUInt32BE(size - 8, 4);
  return Buffer.alloc(count * size, frame);
}

/**
 * @param {tls.TLSSocket} socket
 * @param {Buffer} bytes
 * @returns {Promise<void>}
 */
function roundTrip(socket, bytes) {
  return new Promise((resolve) => {
    let left = bytes.length;
    /** @type {(chunk: Buffer) => void} */
    const count = (chunk) => {
      if ((left -= chunk.length) > 0) return;
      socket.off('data', count);
      resolve();
    };
    socket.on('data', count).write(bytes);
  });
}

/**
 * @template T
 * @param {number} count
 * @param {number} atOnce
 * @param {() => Promise<T>} make
 * @returns {Promise<T[]>}
 */
async function inBatches(count, atOnce, make) {
  const made = [];
  while (made.length < count) {
    made.push(...(await Promise.all(Array.from({ length: Math.min(atOnce, count - made.length) }, make))));
  }
  return made;
}

/**
 * @param {string} why
 * @returns {never}
 */
function fail(why) {
  console.error(why);
  process.exit(1);
}

/** @returns {Promise<void>} */
async function runClient() {
  setTimeout(() => fail('the client ran out of time'), PATIENCE_MS);
  const work = await clients[command](...numbers.map(Number));
  console.log(0);
  await once(process.stdin.on('end', () => process.exit()), 'data');
  console.log(await work());
}

if (command === 'serve') serve(Number(numbers[0]));
else runClient();
