// Small parts that the views share. The page joins these files into one module.

// Children that are strings become text nodes. Nothing in the page is ever parsed as HTML.
function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child !== null && child !== false && child !== ""));
  return node;
}

function address(view, values) {
  const given = Object.entries(values).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `#${view}?${new URLSearchParams(given)}`;
}

// `options` holds pairs of a value and its words.
function choice(name, title, options, chosen, onChoose) {
  const select = el("select", { name }, options.map(([value, words]) => el("option", { value }, words)));
  select.value = chosen ?? "";
  select.addEventListener("change", () => onChoose(select.value));
  return el("label", {}, el("span", {}, title), select);
}

function button(words, href) {
  return href ? el("a", { className: "button", href }, words) : el("span", { className: "button off" }, words);
}

function badge(trial) {
  if (!trial) return el("span", { className: "note" }, "not run");
  return el("span", { className: `badge ${trial.outcome}` }, trial.outcome);
}

const count = (number) => number.toLocaleString("en");
const percent = (share) => (share === null ? "-" : `${Math.round(100 * share)}%`);
