// Power over time. A cell's shade is the share of its column's time that was spent in its bucket.

import { at, html, svg } from "./dom.js";
import { clock, deviceName, isKnown, sum, watts, whole } from "./format.js";

const SHADES = 8;
const TICK_STEPS = [25, 50, 100, 200, 500, 1000, 2000];

/** The square root keeps a spike of 20 ms visible beside a steady load. */
const shadeOf = (share) => Math.min(SHADES, Math.ceil(SHADES * Math.sqrt(share)));

/** The two axes, which all devices share so that they can be compared. */
export class PowerAxes {
  #edges;
  #seen = new Set();

  constructor({ now, columns }, pickedSlot, isLive) {
    this.power = now.power;
    this.end = isLive ? "now" : clock(now.timestamp);
    this.columns = columns;
    this.#edges = now.power.edges;
    let highest = 0;
    for (const [, devices] of columns) {
      for (const [uuid, [counts]] of Object.entries(devices)) {
        this.#seen.add(uuid);
        highest = Math.max(highest, counts.findLastIndex(Boolean));
      }
    }
    this.hasData = this.#edges.length > 0;
    const limits = now.devices.map((each) => 1.07 * (each.power_limit_watts ?? 0));
    this.top = this.hasData ? Math.max(1, this.bounds(highest)[1], ...limits) : 1;
    // The window grows a minute at a time, so that a new agent's first columns are not specks.
    const perMinute = 60 / now.power.column_seconds;
    this.last = now.power.slot;
    this.minutes = Math.ceil((this.last - (columns[0]?.[0] ?? this.last) + 1) / perMinute);
    this.width = this.minutes * perMinute;
    this.first = this.last - this.width + 1;
    this.picked = isKnown(pickedSlot) ? this.clamp(pickedSlot) : null;
  }

  has = (device) => this.hasData && (isKnown(device.power_method) || this.#seen.has(device.uuid));
  clamp = (slot) => Math.max(this.first, Math.min(this.last, slot));
  slotAt = (share) => this.clamp(this.first + Math.floor(share * this.width));
  y = (value) => 1 - value / this.top;

  /** The last bucket has no end, and is drawn a tenth above its start. */
  bounds = (bucket) => [
    this.#edges[bucket - 1] ?? 0,
    this.#edges[bucket] ?? 1.1 * this.#edges.at(-1),
  ];

  range(counts) {
    const [low] = this.bounds(counts.findIndex(Boolean));
    const high = this.#edges[counts.findLastIndex(Boolean)];
    return isKnown(high)
      ? `${whole(low)}–${watts(high)}`
      : `${whole(low)} to over ${watts(this.#edges.at(-1))}`;
  }
}

export function heatmap(device, axes) {
  const own = axes.columns.map(([slot, devices]) => [slot, devices[device.uuid]]);
  const reading = isKnown(axes.picked) ? pickedText(own, axes) : describe(own, axes);
  return html(
    "figure",
    { class: "heatmap" },
    svg(
      "svg",
      {
        class: "plot",
        tabindex: 0,
        role: "slider",
        "aria-label": `Power of ${deviceName(device)} over ${axes.minutes} min`,
        "aria-valuemin": axes.first,
        "aria-valuemax": axes.last,
        "aria-valuenow": axes.picked ?? axes.last,
        "aria-valuetext": reading,
      },
      ticks(axes),
      cells(own, axes),
      limitLine(device.power_limit_watts, axes),
      cursor(axes),
    ),
    html(
      "figcaption",
      {},
      html("span", {}, `−${axes.minutes} min`),
      html("b", {}, reading),
      html("span", {}, axes.end),
    ),
    device.power_method === "average" &&
      html("p", { class: "reason" }, "These are the driver's averages, which hide short spikes."),
  );
}

function cells(own, axes) {
  const paths = Array(SHADES + 1).fill("");
  const box = (slot, low, high) =>
    `M${slot - axes.first} ${(axes.top - high).toFixed(1)}h1v${(high - low).toFixed(1)}h-1z`;
  for (const [slot, column] of own) {
    if (!column) paths[0] += box(slot, 0, axes.top);
    const total = column && sum(column[0]);
    column?.[0].forEach((count, bucket) => {
      if (count) paths[shadeOf(count / total)] += box(slot, ...axes.bounds(bucket));
    });
  }
  return svg(
    "svg",
    { class: "cells", viewBox: `0 0 ${axes.width} ${axes.top}`, preserveAspectRatio: "none" },
    paths.map((d, shade) => svg("path", { class: `shade-${shade}`, d })),
  );
}

function ticks(axes) {
  const step = TICK_STEPS.find((each) => axes.top / each < 4.5) ?? axes.top;
  return svg(
    "g",
    {},
    Array.from({ length: Math.floor(axes.top / step) + 1 }, (_, place) => {
      const y = at(axes.y(place * step));
      return [
        place > 0 && svg("line", { class: "rule", x2: "100%", y1: y, y2: y }),
        svg("text", { class: "left", x: -5, y }, place ? String(place * step) : "0 W"),
      ];
    }),
  );
}

function limitLine(limit, axes) {
  const y = at(axes.y(limit));
  return svg("g", {}, isKnown(limit) && svg("line", { class: "limit", x2: "100%", y1: y, y2: y }));
}

const cursor = ({ picked, first, width }) =>
  isKnown(picked) &&
  svg("rect", {
    class: "cursor",
    x: at((picked - first) / width),
    width: at(1 / width),
    height: "100%",
  });

function describe(own, axes) {
  const columns = own.map(([, column]) => column).filter(Boolean);
  if (!columns.length) return "no samples";
  const counts = columns[0][0].map((_, bucket) => sum(columns.map(([each]) => each[bucket])));
  return `mean ${watts(sum(columns.map(([, total]) => total)) / sum(counts))} · ${axes.range(counts)}`;
}

function pickedText(own, axes) {
  const ago = (axes.last - axes.picked) * axes.power.column_seconds;
  return `${ago ? `−${ago} s` : "newest"}: ${describe(
    own.filter(([slot]) => slot === axes.picked),
    axes,
  )}`;
}

export function legend() {
  const swatch = (shade, x) => svg("rect", { class: `shade-${shade}`, x, width: 10, height: 10 });
  const key = (width, ...shapes) => svg("svg", { width, height: 10, "aria-hidden": true }, shapes);
  const ramp = Array.from({ length: SHADES }, (_, place) => swatch(place + 1, 10 * place));
  return html(
    "p",
    { class: "legend" },
    html("span", {}, "Time at each power: brief", key(10 * SHADES, ramp), "steady"),
    html("span", {}, key(18, svg("line", { class: "limit", x2: 18, y1: 5, y2: 5 })), "limit"),
    html("span", {}, key(10, swatch(0, 0)), "no samples"),
  );
}
