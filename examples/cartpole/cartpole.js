// The game: Gymnasium's CartPole-v1, a 1 kg cart with a 0.1 kg pole, 1 m long, pushed with 10 N.

export const PERIOD = 0.02;
export const TRACK = 2.4;
const PUSH = 1.6; // rad/s

/** x, x_dot, theta and theta_dot, in the order of the policy's labels. */
export function start() {
  return Array.from({ length: 4 }, () => 0.1 * (Math.random() - 0.5));
}

export function step([x, xDot, theta, thetaDot], action) {
  const [sin, cos] = [Math.sin(theta), Math.cos(theta)];
  const drive = ((action === 1 ? 10 : -10) + 0.05 * thetaDot ** 2 * sin) / 1.1;
  const thetaAcc = (9.8 * sin - cos * drive) / (0.5 * (4 / 3 - (0.1 * cos ** 2) / 1.1));
  const xAcc = drive - (0.05 * thetaAcc * cos) / 1.1;
  return [x + PERIOD * xDot, xDot + PERIOD * xAcc, theta + PERIOD * thetaDot, thetaDot + PERIOD * thetaAcc];
}

/** The state once the pole is pushed left (-1) or right (1). */
export function push([x, xDot, theta, thetaDot], direction) {
  return [x, xDot, theta, thetaDot + PUSH * direction];
}

export function hasFallen([x, , theta]) {
  return Math.abs(x) > TRACK || Math.abs(theta) > 0.2095;
}

export function draw(canvas, [x, , theta]) {
  const pen = canvas.getContext("2d");
  const pixelsPerMetre = canvas.width / (2 * TRACK + 0.6);
  const box = (colour, ...place) => {
    pen.fillStyle = colour;
    pen.beginPath();
    pen.roundRect(...place, 0.03);
    pen.fill();
  };
  pen.reset();
  pen.setTransform(pixelsPerMetre, 0, 0, -pixelsPerMetre, canvas.width / 2, canvas.height * 0.82);
  box("#9aa3b2", -TRACK, -0.01, 2 * TRACK, 0.02);
  for (const end of [-TRACK, TRACK]) box("#9aa3b2", end - 0.015, -0.08, 0.03, 0.16);
  pen.translate(x, 0);
  box("#3b78dc", -0.25, -0.1, 0.5, 0.22);
  pen.translate(0, 0.06);
  pen.rotate(-theta);
  box("#e8973a", -0.035, -0.035, 0.07, 1.3);
}
