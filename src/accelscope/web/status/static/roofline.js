// Each operation's speed against its work for a byte of memory traffic, under the chip's limits.

import { advice, at, html, svg } from "./dom.js";
import { duration, plural, scaled } from "./format.js";

const NO_PEAKS =
  "No roof is drawn, since the device's peaks are unknown. " +
  "Set `xla.peak_teraflops` and `xla.peak_gigabytes_per_second`.";

class LogAxis {
  constructor(values) {
    const powers = values.map(Math.log10);
    this.from = Math.floor(Math.min(...powers) - 0.15);
    this.to = Math.max(Math.max(...powers) + 0.35, this.from + 1.2);
  }

  share = (value) => (Math.log10(value) - this.from) / (this.to - this.from);

  ticks() {
    const step = Math.ceil((this.to - this.from) / 7);
    const length = Math.floor((this.to - this.from) / step) + 1;
    return Array.from({ length }, (_, place) => 10 ** (this.from + place * step));
  }
}

/** The first `numbered` operations carry their place in the table. */
export function roofline(
  { operations, peak_flops_per_second: peak, peak_bytes_per_second: bandwidth },
  numbered,
) {
  const points = operations
    .map((each, place) => ({
      ...each,
      place,
      intensity: each.bf16_flops / each.bytes_accessed,
      speed: each.bf16_flops / each.seconds,
    }))
    .filter(({ intensity, speed }) =>
      [intensity, speed].every((each) => each > 0 && each < Infinity),
    );
  if (!points.length) {
    return html(
      "p",
      { class: "empty" },
      "No roofline: none of these operations has a time, FLOPs and bytes.",
    );
  }
  const ridge = peak && bandwidth ? peak / bandwidth : null;
  const across = new LogAxis([
    ...points.map((each) => each.intensity),
    ...(ridge ? [ridge / 10, ridge * 10] : []),
  ]);
  const up = new LogAxis([...points.map((each) => each.speed), ...(ridge ? [peak] : [])]);
  const x = across.share;
  const y = (value) => 1 - up.share(value);
  const absent = operations.length - points.length;
  const label = `Roofline chart of ${plural(points.length, "operation")}, which the table lists`;
  return html(
    "figure",
    { class: "roofline" },
    svg(
      "svg",
      { class: "plot", role: "img", "aria-label": label },
      across
        .ticks()
        .map((value) => [
          svg("line", { class: "rule", x1: at(x(value)), x2: at(x(value)), y2: "100%" }),
          svg("text", { class: "below", x: at(x(value)), y: "100%", dy: 15 }, scaled(value)),
        ]),
      up
        .ticks()
        .map((value) => [
          svg("line", { class: "rule", x2: "100%", y1: at(y(value)), y2: at(y(value)) }),
          svg("text", { class: "left", x: -6, y: at(y(value)) }, scaled(value)),
        ]),
      svg("text", { x: -36, y: -10 }, "bf16 FLOP/s"),
      svg("text", { class: "below", x: "50%", y: "100%", dy: 32 }, "FLOPs for each byte"),
      ridge && roof(peak, bandwidth, 10 ** across.from, x, y),
      dots(points, x, y),
      numbers(
        points.filter((each) => each.place < numbered),
        x,
        y,
      ),
    ),
    html(
      "figcaption",
      { class: "reason" },
      "A larger dot takes more time. ",
      absent > 0 &&
        `Not drawn: ${plural(absent, "operation")} whose FLOPs or bytes are zero or unknown. `,
      !ridge && advice(NO_PEAKS),
    ),
  );
}

function roof(peak, bandwidth, leftmost, x, y) {
  const line = `M0 ${y(leftmost * bandwidth)}L${x(peak / bandwidth)} ${y(peak)}H1`;
  return [
    svg(
      "svg",
      { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
      svg("path", { class: "under-roof", d: `${line}V1H0z` }),
      svg("path", { class: "roof", d: line }),
    ),
    svg(
      "text",
      { class: "peak", x: "100%", y: -10 },
      `Roof: ${scaled(bandwidth, "B/s")}, ${scaled(peak, "FLOP/s")}`,
    ),
  ];
}

function dots(points, x, y) {
  const longest = Math.max(...points.map((each) => each.seconds));
  return [...points]
    .sort((a, b) => b.seconds - a.seconds)
    .map(({ name, limit, place, intensity, speed, seconds }) => {
      const r = Math.max(4, 11 * Math.sqrt(seconds / longest)).toFixed(1);
      const title = `${place + 1}. ${name}: ${duration(seconds)}, ${scaled(speed, "FLOP/s")}, ${scaled(intensity, "FLOP/B")}`;
      return svg(
        "circle",
        { class: `dot by-${limit}`, cx: at(x(intensity)), cy: at(y(speed)), r },
        svg("title", {}, title),
      );
    });
}

/** Dots that crowd together share one label, under the lowest of them. */
function numbers(points, x, y) {
  const labels = [];
  for (const { place, intensity, speed } of points) {
    const here = { left: x(intensity), top: y(speed), places: [] };
    const near = labels.find(
      ({ left, top }) => Math.abs(left - here.left) < 0.07 && Math.abs(top - here.top) < 0.1,
    );
    const label = near ?? labels[labels.push(here) - 1];
    label.top = Math.max(label.top, here.top);
    label.places.push(place + 1);
  }
  return labels.map(({ left, top, places }) =>
    svg("text", { class: "number below", x: at(left), y: at(top), dy: 21 }, places.join(", ")),
  );
}
