// A user with a client certificate, who GETs one path again and again over HTTP/2, one request at a time.
//   node user.js FOLDER PORT PATH COUNT
// Prints 0 after a warm-up. After a line on its input it makes COUNT requests, and prints the bytes that it got.
// @ts-check
'use strict';
const { once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');

const [folder, port, path, count] = process.argv.slice(2);
/** @type {(name: string) => Buffer} */
const read = (name) => fs.readFileSync(`${folder}/${name}`);
const identity = { ca: read('ca.crt'), cert: read('user.crt'), key: read('user.key') };
// Go's windows. With Node's own, of 64 KiB, a list would wait for the client.
const session = http2.connect(`https://127.0.0.1:${port}`, { ...identity, settings: { initialWindowSize: 4 << 20 } });
session.on('connect', () => session.setLocalWindowSize(1 << 30));

/**
 * @param {number} times
 * @returns {Promise<number>} The bytes of the answers.
 */
async function get(times) {
  let bytes = 0;
  for (let done = 0; done < times; done++) {
    const stream = session.request({ ':path': path }).on('data', (chunk) => (bytes += chunk.length));
    const [[response]] = await Promise.all([once(stream, 'response'), once(stream, 'end')]);
    // Anonymous users get 403, so this also shows that the user's name arrived.
    if (response[':status'] !== 200) throw new Error(`${path} got ${response[':status']}`);
  }
  return bytes;
}

/** @returns {Promise<void>} */
async function run() {
  setTimeout(() => process.exit(1), 300_000);
  await get(Number(count) / 5);
  console.log(0);
  await once(process.stdin.on('end', () => process.exit()), 'data');
  console.log(await get(Number(count)));
}

run();
