// A device's health, as the agent has judged it.

import { advice, html } from "./dom.js";
import { capital, span } from "./format.js";

export const faultsOf = (device) =>
  [device.outage, ...device.findings].filter((each) => each && each.level !== "note");

export const worstLevel = (faults) =>
  ["critical", "warning"].find((level) => faults.some((each) => each.level === level));

/** Ages come from the agent's clock alone, since the reader's may differ. */
export const findingText = ({ text, timestamp }, now) =>
  capital(text) + (timestamp ? ` (${span(now.timestamp - timestamp)} ago)` : "");

export const findingList = (findings, now) =>
  html(
    "ul",
    { class: "findings" },
    findings.map((each) =>
      html(
        "li",
        { class: each.level },
        html("span", { class: "unseen" }, `${each.level}: `),
        findingText(each, now),
        each.remedy && html("small", {}, advice(each.remedy)),
      ),
    ),
  );
