// Builds elements and patches them into the page. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Leaves out what a condition gave in place of a child. */
const present = (children) => children.flat(Infinity).filter(Boolean);

export const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS(SVG, tag), attributes, children);

/** A user's text, isolated so that a right-to-left mark in it cannot reorder ours. */
export const userText = (text, attributes = {}) => html("bdi", attributes, text);

/** Our own advice, with its `commands` set as code. */
export const advice = (text) =>
  text.split("`").map((part, place) => (place % 2 ? html("code", {}, part) : part));

/** A coordinate in a chart that stretches with the page. */
export const at = (share) => `${(100 * share).toFixed(2)}%`;

export const figures = (entries) =>
  html(
    "dl",
    { class: "figures" },
    entries
      .filter(Boolean)
      .map(([label, value, detail]) =>
        html(
          "div",
          {},
          html("dt", {}, label),
          html("dd", {}, value, detail && html("small", {}, detail)),
        ),
      ),
  );

export function table(columns, rows) {
  const heads = columns.map((each) => html("th", { scope: "col" }, each));
  const lines = rows.map(([head, ...cells]) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, head),
      cells.map((each) => html("td", {}, each)),
    ),
  );
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, lines));
}

export const section = (id, title, aside, ...children) =>
  html(
    "section",
    { id, "aria-labelledby": `${id}-title` },
    html("div", { class: "heading" }, html("h2", { id: `${id}-title` }, title), aside),
    children,
  );

/** Changes only what differs, so that focus, a selection and a screen reader keep their place. */
export function patch(parent, ...children) {
  const wanted = present(children).map((each) =>
    each instanceof Node ? each : document.createTextNode(each),
  );
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((fresh, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) update(old, fresh);
  });
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, ...fresh.childNodes);
}
