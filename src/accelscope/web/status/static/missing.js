// Each signal that the agent cannot read, with the reason and the remedy.

import { advice, html, section, userText } from "./dom.js";
import { capital, plural } from "./format.js";

const MOST_UNFOLDED = 6;

export function missingSection({ missing }) {
  return section(
    "missing",
    "Missing signals",
    null,
    missing.length
      ? html("ul", { class: "card gaps" }, missing.map(entry))
      : html("p", { class: "empty" }, "None: the agent reads all that its sources give."),
  );
}

function entry({ subjects, signals, detail, remedy }) {
  const names = html(
    "p",
    { class: "labels" },
    signals.map((name) => userText(name)),
  );
  return html(
    "li",
    {},
    html("b", {}, subjects.join(", ").replace(/, [GT]PU/g, ",")),
    html(
      "div",
      {},
      userText(capital(detail)),
      remedy && html("small", {}, advice(remedy.replace(/^None\b/, "Nothing to do"))),
    ),
    signals.length > MOST_UNFOLDED
      ? html("details", {}, html("summary", {}, plural(signals.length, "signal")), names)
      : signals.length
        ? names
        : html("p", { class: "muted" }, "All of its readings"),
  );
}
