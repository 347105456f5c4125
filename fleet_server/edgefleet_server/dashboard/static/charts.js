// Reads out the step of a chart that the pointer, or the arrow keys, have reached.
import { local } from "./enhance.js";

const readout = document.getElementById("readout");
let step = null;

function hide() {
  [readout.textContent, step] = ["", null];
}

function read(plot, choose) {
  const readings = JSON.parse(plot.dataset.readings), box = plot.getBoundingClientRect();
  step = Math.max(0, Math.min(readings.length - 1, choose(readings.length, box)));
  const names = [...plot.closest("figure").querySelectorAll(".legend span")].map((it) => it.textContent);
  const began = new Date(1000 * (Number(plot.dataset.start) + step * plot.dataset.step));
  const values = readings[step].map((value, at) => (names.length > 1 ? `${names[at]}: ${value}` : value));
  readout.textContent = [local(began), ...values].join("\n");
  const x = box.left + ((step + 0.5) / readings.length) * box.width, half = readout.offsetWidth / 2;
  const middle = Math.min(x, document.documentElement.clientWidth - half - 4);
  Object.assign(readout.style, { left: `${middle}px`, top: `${box.top}px` });
  readout.style.setProperty("--at", `${half + x - middle}px`);
}

document.addEventListener("pointermove", ({ target, clientX }) => {
  const plot = target.closest?.(".plot");
  if (plot) read(plot, (steps, box) => Math.floor((steps * (clientX - box.left)) / box.width));
  else if (step !== null) hide();
});

document.addEventListener("keydown", ({ target, key }) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move && target.matches(".plot")) read(target, (steps) => (step === null ? steps : step + move));
  else if (step !== null) hide();
});

document.addEventListener("scroll", hide);
