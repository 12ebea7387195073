// A figure, and a line of its values over the last minute.

import { byId, write } from "./text.js";

const SPAN_S = 60;

export class Chart {
  #points = [];

  constructor(id, format) {
    this.card = byId(id);
    this.format = format;
    this.card.append(byId("chart").content.cloneNode(true));
  }

  /** A null value leaves a gap in the line. */
  add(time, value, note) {
    this.#points = [...this.#points.filter((point) => time - point.time < SPAN_S), { time, value }];
    const top = roundUp(Math.max(...this.#points.map((point) => point.value ?? 0)));
    const place = (point) => [1 - (time - point.time) / SPAN_S, 1 - point.value / top];
    const runs = unbrokenRuns(this.#points).map((run) => run.map(place));

    const part = (selector) => this.card.querySelector(selector);
    write(part("strong"), this.format(value));
    write(part(".note"), note);
    write(part(".top"), this.format(top));
    part(".line").setAttribute("d", runs.map(line).join(""));
    part(".area").setAttribute("d", runs.map(area).join(""));
  }
}

const line = (run) => `M${run[0]}L${run.join(" ")}`;
const area = (run) => `${line(run)}V1H${run[0][0]}Z`;

function unbrokenRuns(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function roundUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / power) * power;
}
