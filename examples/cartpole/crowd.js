// Two hundred carts, each with its own agent. One call decides for them all.

import * as cartpole from "./cartpole.js";

const [COLUMNS, ROWS] = [25, 8];
const FRAMES_TIMED = 60;

export class Crowd {
  #states = Array.from({ length: COLUMNS * ROWS }, cartpole.start);
  #fell = new Uint8Array(this.#states.length);
  #observations = new Float32Array(4 * this.#states.length);
  #falls = 0;
  #spent = { frames: 0, deciding: 0, all: 0 };
  #group;
  #canvas;
  #status;

  constructor(policy, section) {
    this.#group = policy.group(this.#states.length);
    this.#canvas = section.querySelector("canvas");
    this.#status = section.querySelector(".status");
  }

  push(direction) {
    this.#states = this.#states.map((state) => cartpole.push(state, direction));
  }

  step(temperature) {
    const began = performance.now();
    for (const [index, state] of this.#states.entries()) this.#observations.set(state, 4 * index);
    const { action } = this.#group.actSync(this.#observations, { temperature, reset: this.#fell });
    this.#spent.deciding += performance.now() - began;
    this.#states = this.#states.map((state, index) => {
      const next = cartpole.step(state, action[index]);
      this.#fell[index] = cartpole.hasFallen(next);
      this.#falls += this.#fell[index];
      return this.#fell[index] ? cartpole.start() : next;
    });
    this.#spent.all += performance.now() - began;
  }

  draw() {
    const began = performance.now();
    drawCarts(this.#canvas, this.#states);
    this.#spent.all += performance.now() - began;
    if (++this.#spent.frames < FRAMES_TIMED) return;
    const [all, deciding] = [this.#spent.all, this.#spent.deciding].map((ms) => (ms / FRAMES_TIMED).toFixed(2));
    this.#status.textContent = `${all} ms a frame, of which ${deciding} ms to decide · falls: ${this.#falls}`;
    this.#spent = { frames: 0, deciding: 0, all: 0 };
  }
}

function drawCarts(canvas, states) {
  const pen = canvas.getContext("2d");
  const [width, height] = [canvas.width / COLUMNS, canvas.height / ROWS];
  const length = 0.7 * height;
  const [carts, poles] = [new Path2D(), new Path2D()];
  for (const [index, [x, , theta]] of states.entries()) {
    const middle = width * ((index % COLUMNS) + 0.5 + x / (2 * cartpole.TRACK));
    const floor = height * (Math.floor(index / COLUMNS) + 0.85);
    carts.rect(middle - 10, floor - 3, 20, 8);
    poles.moveTo(middle, floor);
    poles.lineTo(middle + length * Math.sin(theta), floor - length * Math.cos(theta));
  }
  pen.reset();
  Object.assign(pen, { fillStyle: "#3b78dc", strokeStyle: "#e8973a", lineWidth: 4 });
  pen.fill(carts);
  pen.stroke(poles);
}
