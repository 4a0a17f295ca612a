// Serves this folder and the three packages that it imports, on loopback: node serve.mjs [PORT]

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname } from "node:path";

const FOLDERS = {
  "": "./",
  "rlserve/": "../../runtime/js/dist/",
  "onnxruntime-web/": "../../runtime/js/node_modules/onnxruntime-web/dist/",
  "noble-hashes/": "../../runtime/js/node_modules/@noble/hashes/",
};
const TYPES = {
  ".html": "text/html",
  ".css": "text/css",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
  ".onnx": "application/octet-stream",
};
// The packages are served without their doc comments, which a bundler would drop too.
const DOC_COMMENTS = /^ *\/\*\*.*?\*\/\n?/gms;

async function contents(folder, file) {
  const bytes = await readFile(new URL(FOLDERS[folder] + file, import.meta.url));
  return folder && extname(file) === ".js" ? String(bytes).replace(DOC_COMMENTS, "") : bytes;
}

const server = createServer(async (request, response) => {
  // A plain name in one of the folders, and nothing else.
  const [, folder = "", name] = /^\/([\w-]+\/)?(\w[\w.-]*)?(?:\?.*)?$/.exec(request.url) ?? ["", "none"];
  const file = name ?? "index.html";
  const isServed = Object.hasOwn(FOLDERS, folder) && TYPES[extname(file)];
  const body = isServed && (await contents(folder, file).catch(() => null));
  response.writeHead(body ? 200 : 404, { "Content-Type": body ? TYPES[extname(file)] : "text/plain" });
  response.end(body || "Not found.\n");
});
server.on("error", (error) => {
  console.error(`error: ${error.message}. Name another port: make page PORT=8001`);
  process.exitCode = 2;
});
server.listen(Number(process.argv[2] ?? 8000), "127.0.0.1", () => {
  console.log(`Open http://127.0.0.1:${server.address().port}/`);
});
