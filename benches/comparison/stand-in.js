// A stand-in apiserver for the workloads that nginx cannot serve: watches, logs, writes and execs.
//   node stand-in.js FOLDER PORT EVENT_SECONDS
// @ts-check
'use strict';
const { createHash } = require('node:crypto');
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const zlib = require('node:zlib');

/** @typedef {(version: string, text: string) => Buffer} Encoder */
/** @typedef {{ type: string, size: number, encode: Encoder, gzip?: boolean }} Format */

const [folder, port, eventSeconds] = process.argv.slice(2);
const JSON_TYPE = 'application/json';
// From RFC 6455, section 1.3.
const WEBSOCKET_GUID = '258EAFA5-E914-47DA-95CA-C5AB0DC85B11';
// Each event has this character once, by which clients count events in any encoding.
const MARK = '~';
// Text that compresses about as well as an object does.
const TEXT = Array.from({ length: 40_000 }, (_, n) => `key-${(n * 7919) % 1009} `).join('');

/** @type {(object: object, type?: string) => Buffer} */
const jsonEvent = (object, type = 'MODIFIED') => Buffer.from(`${JSON.stringify({ type, object })}\n`);
/** @type {(resourceVersion: string, k: string) => object} */
const configMap = (resourceVersion, k) => ({
  kind: 'ConfigMap',
  apiVersion: 'v1',
  metadata: { name: MARK, resourceVersion },
  data: { k },
});
/** @type {Encoder} */
const json = (version, text) => jsonEvent(configMap(version, text));
/** @type {Encoder} */
function table(resourceVersion, text) {
  const rows = [{ cells: ['a', 1, '1s'], object: configMap(resourceVersion, text) }];
  return jsonEvent({ kind: 'Table', apiVersion: 'meta.k8s.io/v1', metadata: { resourceVersion }, rows });
}
/** @type {Encoder} */
function protobuf(version, text) {
  /** @type {(value: number) => number[]} */
  const varint = (value) => (value < 128 ? [value] : [(value & 127) | 128, ...varint(value >> 7)]);
  /** @type {(number: number, ...parts: (Buffer | string)[]) => Buffer} */
  const field = (number, ...parts) => {
    const value = Buffer.concat(parts.map((part) => Buffer.from(part)));
    return Buffer.concat([Buffer.from([(number << 3) | 2, ...varint(value.length)]), value]);
  };
  const object = field(2, field(1, field(1, MARK), field(6, version)), field(2, field(1, 'k'), field(2, text)));
  const event = Buffer.concat([field(1, 'MODIFIED'), field(2, field(1, 'k8s\0', object))]);
  const length = Buffer.alloc(4);
  length.writeUInt32BE(event.length);
  return Buffer.concat([length, event]);
}

/** A watch names its format as its label selector. @type {Record<string, Format>} */
const FORMATS = {
  json: { type: JSON_TYPE, size: 900, encode: json },
  large: { type: JSON_TYPE, size: 256 << 10, encode: json },
  table: { type: JSON_TYPE, size: 800, encode: table },
  protobuf: { type: 'application/vnd.kubernetes.protobuf;stream=watch', size: 980, encode: protobuf },
  gzip: { type: JSON_TYPE, size: 900, encode: json, gzip: true },
};
/** @type {Map<Format, Set<http2.Http2ServerResponse>>} */
const watches = new Map();
let version = 1000;

/** @returns {void} */
function sendEvents() {
  version++;
  for (const [format, responses] of watches) {
    const plain = format.encode(`${version}`, TEXT.slice(0, format.size));
    // An apiserver ends a gzip member at each flush.
    const event = format.gzip ? zlib.gzipSync(plain, { level: 1 }) : plain;
    for (const response of responses) response.write(event);
  }
}

/** @type {(format: Format, response: http2.Http2ServerResponse) => void} */
function watch(format, response) {
  const responses = watches.get(format) ?? new Set();
  watches.set(format, responses.add(response.on('close', () => responses.delete(response))));
  response.writeHead(200, { 'content-type': format.type, ...(format.gzip && { 'content-encoding': 'gzip' }) });
  // An empty write sends the headers now, over both HTTP versions.
  response.write('');
}

/**
 * Lines of 100 bytes, in the kubelet's form. The container's name is the log's size in MiB.
 * @type {(query: URLSearchParams, response: http2.Http2ServerResponse) => Promise<void>}
 */
async function log(query, response) {
  const lines = (Number(query.get('container')) * 2 ** 20) / 100;
  const isStamped = query.has('timestamps');
  response.writeHead(200, { 'content-type': 'text/plain' });
  for (let line = 0; line < lines; ) {
    let chunk = '';
    for (const end = line + 250; line < end; line++) {
      const digits = `${line}`.padStart(9, '0');
      chunk += `${isStamped ? `2027-01-01T00:00:00.${digits}Z ` : ''}${digits} ${TEXT.slice(0, 89)}\n`;
    }
    if (!response.write(chunk)) await once(response, 'drain');
  }
  response.end();
}

/**
 * Over SPDY it echoes the bytes. Over WebSocket it answers each frame of stdin with one of stdout, and the command's
 * name is the size of both.
 * @type {(request: http2.Http2ServerRequest, socket: import('node:tls').TLSSocket) => void}
 */
function exec({ headers, url }, socket) {
  const accept = createHash('sha1').update(`${headers['sec-websocket-key']}${WEBSOCKET_GUID}`).digest('base64');
  const protocol =
    headers.upgrade === 'websocket'
      ? `Sec-WebSocket-Protocol: v5.channel.k8s.io\r\nSec-WebSocket-Accept: ${accept}`
      : 'X-Stream-Protocol-Version: v4.channel.k8s.io';
  socket.on('error', () => socket.destroy()).setNoDelay();
  socket.write(
    `HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: ${headers.upgrade}\r\n${protocol}\r\n\r\n`,
  );
  if (headers.upgrade !== 'websocket') return void socket.pipe(socket);
  const size = Number(queryOf(url).get('command'));
  const frame = Buffer.alloc(size);
  frame.set(size < 128 ? [0x82, size - 2, 1] : [0x82, 126, (size - 4) >> 8, (size - 4) & 255, 1]);
  let unanswered = 0;
  socket.on('data', (chunk) => {
    for (unanswered += chunk.length; unanswered >= size; unanswered -= size) socket.write(frame);
  });
}

/** @type {(url: string) => URLSearchParams} */
const queryOf = (url) => new URLSearchParams(url.split('?')[1]);
/** @type {(name: string) => Buffer} */
const read = (name) => fs.readFileSync(`${folder}/${name}`);

// The cipher and the stream limit are a Go apiserver's.
const identity = { key: read('server.key'), cert: read('server.crt'), ciphers: 'TLS_AES_128_GCM_SHA256' };
http2
  .createSecureServer({ ...identity, allowHTTP1: true, maxSessionMemory: 100, settings: { maxConcurrentStreams: 100 } })
  .on('request', (request, response) => {
    if (request.url.endsWith('/selfsubjectreviews')) return void response.writeHead(201).end(read('review.json'));
    if (request.method === 'POST') return void request.resume().on('end', () => response.end(TEXT.slice(0, 900)));
    const query = queryOf(request.url);
    if (query.has('watch')) return watch(FORMATS[query.get('labelSelector') ?? 'json'], response);
    if (query.has('follow')) return void log(query, response);
    response.writeHead(200, { 'content-type': JSON_TYPE }).end('{}');
  })
  .on('upgrade', exec)
  .listen({ port: Number(port), host: '127.0.0.1', backlog: 4096 });
setInterval(sendEvents, Number(eventSeconds) * 1000);
