// Clients that hold streams open, to stand-in.js.
//   node streams.js FOLDER PORT watch[:FORMAT]|hold|open|echo[:websocket] COUNT SECONDS
//   node streams.js FOLDER PORT bulk[:websocket] GIB
//   node streams.js FOLDER PORT log MIB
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

const [folder, portText, job, ...numbers] = process.argv.slice(2);
const [command, variant] = job.split(':');
const port = Number(portText);
/** @type {(name: string) => Buffer} */
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const secureContext = tls.createSecureContext({ ca: read('ca.crt') });
const TOKEN = `Bearer ${read('token')}`;
const PATIENCE_MS = 300_000;
const IS_WEBSOCKET = variant === 'websocket';
const UPGRADE = IS_WEBSOCKET
  ? `websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: ${'A'.repeat(22)}==\r\n` +
    'Sec-WebSocket-Protocol: v5.channel.k8s.io'
  : 'SPDY/3.1\r\nX-Stream-Protocol-Version: v4.channel.k8s.io';
/** @type {Record<string, Record<string, string>>} */
const WATCH_HEADERS = {
  table: { accept: 'application/json;as=Table;v=v1;g=meta.k8s.io' },
  protobuf: { accept: 'application/vnd.kubernetes.protobuf' },
  gzip: { 'accept-encoding': 'gzip' },
};

/** @type {Record<string, (...numbers: number[]) => Promise<Work>>} */
const clients = {
  // Twenty watches a connection, as a controller has.
  async watch(count, seconds) {
    const path = `/api/v1/configmaps?watch=true&resourceVersion=1000${variant ? `&labelSelector=${variant}` : ''}`;
    const headers = { ':path': path, authorization: TOKEN, ...WATCH_HEADERS[variant] };
    let events = 0;
    /** @type {Promise<unknown>[]} */
    const firstEvents = [];
    await inBatches(Math.ceil(count / 20), 4, async () => {
      const session = connect();
      await inBatches(20, 20, async () => {
        const stream = session.request(headers).on('close', () => fail('a watch ended'));
        const body = variant === 'gzip' ? stream.pipe(zlib.createGunzip()) : stream;
        body.on('data', (chunk) => {
          for (let at = 0; (at = chunk.indexOf('~', at) + 1); ) events++;
        });
        firstEvents.push(once(body, 'data'));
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
    for (const socket of await inBatches(count, 20, () => openExec(20_000))) await roundTrip(socket, screenful);
    return () => sleep(seconds * 1000, count);
  },

  async open(count) {
    return async () => (await clients.hold(count, 0))();
  },

  async echo(count, seconds) {
    const sockets = await inBatches(count, 20, () => openExec(64));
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
    const socket = await openExec(32 << 10);
    const block = dataFrames(512, 32 << 10);
    return async () => {
      let moved = 0;
      for (; moved < gib; moved += (2 * block.length) / 2 ** 30) await roundTrip(socket, block);
      return moved;
    };
  },

  async log(mib) {
    const session = connect();
    await once(session, 'connect');
    return async () => {
      const path = `/api/v1/namespaces/default/pods/box/log?follow=true&container=${mib}`;
      let bytes = 0;
      for await (const chunk of session.request({ ':path': path, authorization: TOKEN })) bytes += chunk.length;
      return Math.round(bytes / 2 ** 20) === mib ? mib : fail(`the log had ${bytes} bytes`);
    };
  },
};

/**
 * With Go's windows.
 * @returns {http2.ClientHttp2Session}
 */
function connect() {
  const options = { secureContext, maxSessionMemory: 100, settings: { initialWindowSize: 4 << 20 } };
  const session = http2.connect(`https://127.0.0.1:${port}`, options);
  return session.on('connect', () => session.setLocalWindowSize(1 << 30));
}

/**
 * Over SPDY it opens its error stream, so that a proxy that follows frames has to.
 * @param {number} frameSize
 * @returns {Promise<tls.TLSSocket>}
 */
async function openExec(frameSize) {
  const socket = tls.connect({ host: '127.0.0.1', port, secureContext, ALPNProtocols: ['http/1.1'] }).setNoDelay();
  socket.write(
    `${IS_WEBSOCKET ? 'GET' : 'POST'} /api/v1/namespaces/default/pods/box/exec?command=${frameSize}` +
      `&stdin=true&stdout=true HTTP/1.1\r\nHost: localhost\r\nAuthorization: ${TOKEN}\r\n` +
      `Connection: Upgrade\r\nUpgrade: ${UPGRADE}\r\nContent-Length: 0\r\n\r\n`,
  );
  const [head] = await once(socket, 'data');
  if (!`${head}`.startsWith('HTTP/1.1 101')) fail(`an exec got ${head}`);
  if (!IS_WEBSOCKET) await roundTrip(socket, OPEN_ERROR_STREAM);
  return socket.on('end', () => fail('an exec ended'));
}

/** SYN_STREAM for stream 1, with the one header `streamtype: error`. */
const OPEN_ERROR_STREAM = (() => {
  const headers = '\0\0\0\x01\0\0\0\x0astreamtype\0\0\0\x05error';
  const block = zlib.deflateSync(headers, { finishFlush: zlib.constants.Z_SYNC_FLUSH });
  return Buffer.from([0x80, 3, 0, 1, 0, 0, 0, 10 + block.length, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, ...block]);
})();

/**
 * Frames of stdin, each of `size` bytes with its head.
 * @param {number} count
 * @param {number} size
 * @returns {Buffer}
 */
function dataFrames(count, size) {
  const frame = Buffer.alloc(size);
  // A WebSocket frame's mask and its channel are zero.
  if (!IS_WEBSOCKET) frame.set([0, 0, 0, 3, 0, 0, (size - 8) >> 8, (size - 8) & 255]);
  else frame.set(size < 128 ? [0x82, 0x80 | (size - 6)] : [0x82, 0x80 | 126, (size - 8) >> 8, (size - 8) & 255]);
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

runClient();
