import { load, readManifest } from "rlserve/compiled";
import * as cartpole from "./cartpole.js";
import { Crowd } from "./crowd.js";
import { element, manifestView } from "./manifest.js";

const find = (selector) => document.querySelector(selector);
const [canvas, slider] = [find("#game canvas"), find("#temperature")];

// What this page relies on. A policy with its observations in another order would be refused here.
const contract = {
  control_period: cartpole.PERIOD,
  observations: [{ labels: ["x", "x_dot", "theta", "theta_dot"] }],
  actions: [{ labels: ["left", "right"] }],
};

let state = cartpole.start();
let crowd;
let chosenFile;

async function play() {
  const policy = await load("cartpole.wasm", { expect: contract });
  const agent = policy.agent({ extras: ["probs__action"] });
  crowd = new Crowd(policy, find("#crowd"));
  const showProbabilities = bars(contract.actions[0].labels);
  if (!chosenFile) find("#manifest").replaceChildren(...manifestView("cartpole.wasm", policy.manifest));

  let [steps, falls, due] = [0, 0, 0];
  for (;;) {
    const now = await new Promise(requestAnimationFrame);
    const temperature = slider.valueAsNumber;
    // The policy acts every 20 ms, whatever the screen's rate. Time in a hidden tab is not made up.
    for (due = Math.max(due, now - 100); due < now; due += 1000 * cartpole.PERIOD) {
      const decision = agent.actSync(state, { temperature });
      state = cartpole.step(state, decision.action);
      steps += 1;
      if (cartpole.hasFallen(state)) {
        [state, steps, falls] = [cartpole.start(), 0, falls + 1];
        agent.reset();
      }
      showProbabilities(decision.extras.probs__action);
      crowd.step(temperature);
    }
    cartpole.draw(canvas, state);
    crowd.draw();
    find("#status").textContent = `Up for ${steps} steps · falls: ${falls}`;
    find("output[for=temperature]").value = temperature.toFixed(1);
  }
}

function bars(labels) {
  const rows = labels.map((label) => [element("span", label), element("progress"), element("output")]);
  find("#probabilities").replaceChildren(...rows.flat());
  return (probabilities) => {
    for (const [index, [label, bar, number]] of rows.entries()) {
      bar.value = probabilities[index];
      bar.ariaLabel = label.textContent;
      number.value = `${Math.round(100 * probabilities[index])}%`;
    }
  };
}

function push(direction) {
  state = cartpole.push(state, direction);
  crowd?.push(direction);
}

async function inspect(file) {
  if (!file) return;
  chosenFile = file;
  find("#manifest").replaceChildren();
  const manifest = readManifest(await file.arrayBuffer(), { name: file.name });
  find("#manifest").replaceChildren(...manifestView(file.name, manifest));
  find("#error").hidden = true;
}

function showError(error) {
  Object.assign(find("#error"), { textContent: error.message, hidden: false });
}

for (const button of document.querySelectorAll("[data-push]")) button.onclick = () => push(Number(button.dataset.push));
canvas.onpointerdown = ({ offsetX }) => push(offsetX / canvas.clientWidth < 0.5 + state[0] / 5.4 ? 1 : -1);
find("#drop input").onchange = ({ target }) => {
  inspect(target.files[0]).catch(showError);
  target.value = ""; // Or choosing the same file again would not count as a change.
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  inspect(event.dataTransfer.files[0]).catch(showError);
};
play().catch((error) => {
  find("#status").textContent = `The policy cannot play. ${error.message}`;
});
