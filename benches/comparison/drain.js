// The parts of the drain measurement: a stand-in apiserver whose watches can move, their clients, and a bystander.
//   node drain.js FOLDER PORT serve COUNT    answers "count" with its open watches; "bookmark" sends each a bookmark
//   node drain.js FOLDER PORT watch COUNT    answers "mark", and then "missing" with the watches that are not whole
//   node drain.js FOLDER PORT ask RATE       answers any line with the median, p99 and maximum µs since the last one
// Each prints 0 once it is ready, and then a line of numbers for each line of its input.
//
// The clock stands in for etcd, so that all stand-ins have the same history: in millisecond V, the one ConfigMap of
// namespace V % COUNT changes, and V is its version. Each namespace has one watch.
// @ts-check
'use strict';
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const readline = require('node:readline');
const { setTimeout: sleep } = require('node:timers/promises');
const tls = require('node:tls');

/** @typedef {(line: string) => number[] | Promise<number[]>} Answer */
/** @typedef {import('node:stream').Writable} Writable */
/** @typedef {{ body: Writable, namespace: number, after: number }} Served */

const [folder, port, command, amount] = process.argv.slice(2);
/** @type {(name: string) => Buffer} */
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const secureContext = tls.createSecureContext({ ca: read('ca.crt') });
const SMALL = '/api/v1/namespaces/default/configmaps/small';
const WATCHES_A_CONNECTION = 100;
// As an apiserver's: one a minute, and one just before a watch's timeout.
const BOOKMARK_EVERY_MS = 60_000;
const BOOKMARK_LEAD_MS = 2000;

/** @type {Record<string, (amount: number) => Promise<Answer>>} */
const parts = {
  async serve(count) {
    /** @type {Served[][]} */
    const watches = Array.from({ length: count }, () => []);
    const data = `,"data":{"k":"${'x'.repeat(900)}"}`;
    const small = JSON.stringify({ data: 'x'.repeat(2048) });
    let [version, open] = [Date.now(), 0];

    /** @type {(watch: Served, type: string, at: number) => void} */
    const send = ({ body, after }, type, at) => {
      if (at <= after || body.writableEnded) return;
      const [name, rest] = type === 'BOOKMARK' ? ['', ''] : ['"name":"a",', data];
      const object = `{"kind":"ConfigMap","apiVersion":"v1","metadata":{${name}"resourceVersion":"${at}"}${rest}}`;
      body.write(`{"type":"${type}","object":${object}}\n`);
    };
    const catchUp = () => {
      for (const now = Date.now(); version < now; ) {
        version++;
        for (const watch of watches[version % count]) send(watch, 'MODIFIED', version);
        for (let namespace = version % BOOKMARK_EVERY_MS; namespace < count; namespace += BOOKMARK_EVERY_MS) {
          for (const watch of watches[namespace]) send(watch, 'BOOKMARK', version);
        }
      }
    };
    setInterval(catchUp, 5);

    /** @type {(target: string, body: Writable) => void} */
    const answer = (target, body) => {
      body.on('error', () => body.destroy());
      const namespace = Number(/namespaces\/n(\d+)\/configmaps\?.*watch=/.exec(target)?.[1]);
      if (Number.isNaN(namespace)) return void body.end(target === SMALL ? small : '{}');
      const query = new URLSearchParams(target.split('?')[1]);
      const watch = { body, namespace, after: Number(query.get('resourceVersion')) };
      for (let at = nextChange(namespace, watch.after, count); at <= version; at += count) send(watch, 'MODIFIED', at);
      let timer = setTimeout(
        () => {
          send(watch, 'BOOKMARK', version);
          timer = setTimeout(() => body.end(), BOOKMARK_LEAD_MS);
        },
        Number(query.get('timeoutSeconds') ?? 1800) * 1000 - BOOKMARK_LEAD_MS,
      );
      watches[namespace].push(watch);
      open++;
      body.on('close', () => {
        clearTimeout(timer);
        watches[namespace] = watches[namespace].filter((other) => other !== watch);
        open--;
      });
    };

    const identity = { key: read('server.key'), cert: read('server.crt'), ciphers: 'TLS_AES_128_GCM_SHA256' };
    const server = http2.createSecureServer({ ...identity, allowHTTP1: true, settings: { maxConcurrentStreams: 100 } });
    const json = { 'content-type': 'application/json' };
    server.on('request', (request, response) => {
      response.writeHead(200, json).write('');
      answer(request.url, response);
    });
    // HTTP/2 bypasses the objects that Node.js makes for 'request', which are slow at this scale.
    server.removeAllListeners('stream').on('stream', (stream, headers) => {
      if (stream.destroyed) return;
      stream.respond(json);
      answer(`${headers[':path']}`, stream);
    });
    await once(server.listen({ port: Number(port), host: '127.0.0.1', backlog: 4096 }), 'listening');
    return (line) => {
      if (line === 'bookmark') {
        catchUp();
        for (const watch of watches.flat()) send(watch, 'BOOKMARK', version);
      }
      return [open];
    };
  },

  // A watch is whole if it is open, has had each of its events once and in order, and has heard of a version
  // since the mark.
  async watch(count) {
    /** @type {{ version: number, broken: boolean }[]} */
    const watches = [];

    /** @type {(session: http2.ClientHttp2Session, authorization: string, namespace: number) => Promise<void>} */
    const open = (session, authorization, namespace) => {
      const watch = (watches[namespace] = { version: Date.now(), broken: false });
      const query = `allowWatchBookmarks=true&resourceVersion=${watch.version}&timeoutSeconds=600&watch=true`;
      const path = `/api/v1/namespaces/n${namespace}/configmaps?${query}`;
      const stream = session.request({ ':path': path, authorization });
      let unfinished = '';
      stream.on('data', (chunk) => {
        const lines = (unfinished + chunk).split('\n');
        unfinished = lines.pop() ?? '';
        for (const { type, object } of lines.map((line) => JSON.parse(line))) {
          const version = Number(object.metadata?.resourceVersion);
          const due = nextChange(namespace, watch.version, count);
          watch.broken ||= !(type === 'BOOKMARK' ? version >= watch.version && version < due : version === due);
          watch.version = version;
        }
      });
      const broke = () => (watch.broken = true);
      return succeeds(stream.on('error', broke).on('close', broke));
    };

    let next = 0;
    const connectMore = async () => {
      while (next < count) {
        const first = next;
        next += WATCHES_A_CONNECTION;
        const [session, authorization] = [connect().on('error', console.error), `Bearer node-${first}`];
        // As an informer, which lists before it watches.
        await succeeds(session.request({ ':path': SMALL, authorization }).resume());
        const length = Math.min(WATCHES_A_CONNECTION, count - first);
        await Promise.all(Array.from({ length }, (_, index) => open(session, authorization, first + index)));
      }
    };
    await Promise.all(Array.from({ length: 4 }, connectMore));

    let mark = 0;
    const waiting = () => watches.filter((watch) => !watch.broken && watch.version < mark).length;
    return async (line) => {
      if (line === 'mark') return [(mark = Date.now())];
      for (let before = Infinity, now; (now = waiting()) && now < before; before = now) await sleep(2000);
      return [waiting() + watches.filter((watch) => watch.broken).length];
    };
  },

  // On a schedule, so that a slow answer does not thin out the requests that would have been slow too.
  async ask(rate) {
    const session = connect();
    /** @type {Promise<number>[]} */
    let asked = [];
    const get = async () => {
      const began = performance.now();
      const stream = session.request({ ':path': SMALL, authorization: 'Bearer bystander' }).resume();
      await Promise.all([succeeds(stream), once(stream, 'end')]);
      return (performance.now() - began) * 1000;
    };
    for (let warm = 0; warm < 500; warm++) await get();
    setInterval(() => asked.push(get()), 1000 / rate);
    return async () => {
      const window = [...asked, get()];
      asked = [];
      const micros = (await Promise.all(window)).sort((a, b) => a - b);
      return [0.5, 0.99, 1].map((share) => micros[Math.ceil(share * micros.length) - 1]);
    };
  },
};

/** @type {(namespace: number, after: number, count: number) => number} */
const nextChange = (namespace, after, count) => after + count - ((after - namespace) % count);

/** @type {() => http2.ClientHttp2Session} */
const connect = () => http2.connect(`https://127.0.0.1:${port}`, { secureContext });

/**
 * @param {http2.ClientHttp2Stream} stream
 * @returns {Promise<void>}
 */
async function succeeds(stream) {
  const [response] = await once(stream, 'response');
  if (response[':status'] !== 200) throw new Error(`a request got ${response[':status']}`);
}

/** @returns {Promise<void>} */
async function main() {
  setTimeout(() => process.exit(1), 600_000);
  const answer = await parts[command](Number(amount));
  console.log(0);
  for await (const line of readline.createInterface(process.stdin)) console.log((await answer(line)).join(' '));
  process.exit();
}

main();
