// Times actSync on a .wasm policy and act on its .onnx file in turns: node race.mjs WASM ONNX TURNS
import { load } from "../../runtime/js/dist/index.js";

const [wasm, onnx] = await Promise.all(process.argv.slice(2, 4).map((path) => load(path)));
const obs = Float32Array.from({ length: wasm.manifest.observations[0].shape[0] }, () => 2 * Math.random() - 1);
const [compiled, general] = [wasm.agent(), onnx.agent()];

function timeCompiled(calls) {
  const start = performance.now();
  for (let call = 0; call < calls; call++) compiled.actSync(obs);
  return (1e6 * (performance.now() - start)) / calls;
}

async function timeGeneral(calls) {
  const start = performance.now();
  for (let call = 0; call < calls; call++) await general.act(obs);
  return (1e6 * (performance.now() - start)) / calls;
}

for (let turn = 0; turn < Number(process.argv[4]); turn++) console.log(timeCompiled(500), await timeGeneral(50));
