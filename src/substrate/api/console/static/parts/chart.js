// A chart over time, in SVG: stacked bars and lines, with the figures of one period under the pointer or the keys.

import { el, fill, svg } from "../dom.js";
import { clock, day, moment } from "../format.js";

const MARGIN = { top: 10, right: 6, bottom: 24, left: 50 };
const LABEL_WIDTH = 76;
const TICKS_S = [60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 1209600];

/**
 * `times` are the periods' starts. A series is `{ name, tone, shape, values }`: its shape is bar, line or dashed, and
 * a value may be null. `write` spells a value, and `mark` one on the axis. The axis reaches `least` or more.
 */
export function chart({ name, times, series, write, mark = write, height = 190, least = 0, log = false }) {
  const bars = series.filter((each) => each.shape === "bar");
  const stacked = (index, upTo) => bars.slice(0, upTo).reduce((sum, each) => sum + (each.values[index] ?? 0), 0);
  const highest = Math.max(least, ...times.map((_, index) => stacked(index)), ...series.flatMap((x) => x.values));
  const lowest = Math.min(highest || 1, ...series.flatMap((each) => each.values).filter(Boolean));
  const hasZero = series.some((each) => each.values.includes(0)); // a log scale then gets a floor for it
  const levels = log ? powersOfTen(hasZero ? lowest / 10 : lowest, highest || 1) : levelsUpTo(highest);
  const isZero = (level) => !level || (hasZero && level === levels[0]);
  const [picture, cursor, readout] = [svg("svg", { height }), svg("rect.cursor"), el("div", { role: "status" })];
  let slot = 0;
  let current = null;

  const x = (index) => MARGIN.left + index * slot;
  const floor = height - MARGIN.bottom;
  const rise = (value) => (log ? Math.log(Math.max(value / levels[0], 1)) : value);
  const y = (value) => floor - (rise(value) / rise(levels.at(-1))) * (floor - MARGIN.top);

  const drawBars = ({ tone, values }, layer) => values.map((value, index) => {
    if (!value) return null;
    const [base, top] = [y(stacked(index, layer)), y(stacked(index, layer + 1))];
    return svg(`rect.bar.${tone}`, { x: x(index + 0.13), width: slot * 0.74, y: top, height: base - top });
  });

  function drawLine({ tone, shape, values }) {
    const step = (value, index) =>
      value === null ? "" : `${values[index - 1] == null ? "M" : "L"}${x(index + 0.5)} ${y(value)}`;
    const isAlone = (index) => values[index] !== null && values[index - 1] == null && values[index + 1] == null;
    return [
      svg(`path.${shape}.${tone}`, { d: values.map(step).join("") }),
      values.map((value, i) => isAlone(i) && svg(`circle.${tone}`, { cx: x(i + 0.5), cy: y(value), r: 2.5 })),
    ];
  }

  function draw(width) {
    slot = Math.max(width - MARGIN.left - MARGIN.right, 1) / times.length;
    fill(picture,
      cursor,
      levels.map((level) => [
        svg("line.level", { x1: MARGIN.left, x2: x(times.length), y1: y(level), y2: y(level) }),
        svg("text", { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" }, isZero(level) ? "0" : mark(level)),
      ]),
      ticks(times, slot).map(([at, words]) =>
        svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, words)),
      bars.map(drawBars),
      series.filter((each) => each.shape !== "bar").map(drawLine));
  }

  function point(index) {
    current = index === null ? null : Math.min(Math.max(index, 0), times.length - 1);
    const place = { x: x(current), y: MARGIN.top, width: current === null ? 0 : slot, height: floor - MARGIN.top };
    Object.entries(place).forEach((pair) => cursor.setAttribute(...pair));
    const side = current < times.length / 2 ? { right: `${MARGIN.right}px` } : { left: `${MARGIN.left}px` };
    fill(readout, current !== null && el("div.tip", { style: side },
      el("strong", moment(times[current])),
      series.map((each) => el("div", key(each), el("b", write(each.values[current]))))));
  }

  const follow = (event) => point(Math.floor((event.clientX - plot.getBoundingClientRect().x - MARGIN.left) / slot));
  const plot = el("div.plot", {
    tabindex: 0,
    role: "group",
    "aria-label": `${name}. The arrow keys read each period.`,
    onpointerdown: follow,
    onpointermove: follow,
    onpointerleave: (event) => event.pointerType === "mouse" && point(null), // a finger leaves as its tap ends
    onblur: () => point(null),
    onkeydown(event) {
      const [last, from] = [times.length - 1, current ?? times.length];
      const next = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last, Escape: null }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      point(next);
    },
  }, picture, readout);
  new ResizeObserver(([entry]) => draw(entry.contentRect.width)).observe(plot);
  return [plot, el("div.legend", series.map(key))];
}

const key = ({ name, tone, shape }) => el(`span.key.${shape}.${tone}`, name);

/** Round values from 0 to at least `highest`. */
function levelsUpTo(highest) {
  const rough = (highest || 1) / 4;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  return Array.from({ length: Math.ceil((highest || 1) / step) + 1 }, (_, index) => index * step);
}

function powersOfTen(lowest, highest) {
  const last = Math.ceil(Math.log10(highest));
  const first = Math.min(Math.floor(Math.log10(lowest)), last - 1);
  const step = Math.ceil((last - first) / 6);
  return Array.from({ length: Math.ceil((last - first) / step) + 1 }, (_, index) => 10 ** (first + index * step));
}

/** Round local times that have room for their labels, each as its place among the periods and its words. */
function ticks(times, slot) {
  const periodS = times[1] - times[0];
  const everyS = TICKS_S.find((each) => (each / periodS) * slot >= LABEL_WIDTH) ?? TICKS_S.at(-1);
  const zoneS = new Date(times[0] * 1000).getTimezoneOffset() * 60;
  const found = [];
  for (let time = Math.ceil((times[0] - zoneS) / everyS) * everyS + zoneS; ; time += everyS) {
    const at = (time - times[0]) / periodS;
    if ((times.length - at) * slot < LABEL_WIDTH / 4) return found;
    found.push([at, (time - zoneS) % 86400 ? clock(time) : day(time)]);
  }
}
