// Show the view that the address names, and keep the reader's place and focus.

const BUILDERS = { tables: tablesView, trials: trialsView, trace: traceView };
const views = [...document.querySelectorAll(".view")];
const left = new Map(); // by address, so that Back returns to the mark that was clicked
let shown = null; // the address of what is on the screen

const FOCUSABLE = "a, button, select, input";
const keyOf = (node) => node.getAttribute("name") ?? node.getAttribute("href") ?? node.getAttribute("xlink:href");

// Change a view's settings, with no jump to the top.
function go(view, query, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address(view, query));
  route({ inPlace: true });
}

// Replace a view's children, without detaching one that it already has: that would take the focus from it.
function fill(view, content) {
  const kept = content.findIndex((node) => node.parentNode === view);
  if (kept < 0) return view.replaceChildren(...content);
  for (const node of [...view.children]) if (node !== content[kept]) node.remove();
  content[kept].before(...content.slice(0, kept));
  content[kept].after(...content.slice(kept + 1));
}

async function route({ inPlace = false } = {}) {
  const hash = location.hash;
  const [asked, search] = hash.slice(1).split("?");
  const view = views.find((one) => one.id === asked) ?? views[0];
  const content = await BUILDERS[view.id]?.(Object.fromEntries(new URLSearchParams(search))).catch((error) => [
    el("h1", {}, "This cannot be read"),
    el("p", { className: "warning" }, `The file may be cut short, or this browser older than 2023 (${error.message}).`),
  ]);
  if (hash !== location.hash) return; // the reader has moved on
  const here = { top: scrollY, across: scrollX, focus: keyOf(document.activeElement) };
  const place = inPlace ? here : left.get(hash);
  left.set(shown, here);
  if (content) fill(view, content.filter(Boolean));
  for (const one of views) one.hidden = one !== view;
  for (const tab of document.querySelectorAll("header nav a")) {
    tab.ariaCurrent = tab.hash === `#${view.id === "trace" ? "trials" : view.id}` ? "page" : null;
  }
  if (shown !== null) refocus(view, [here.focus, place?.focus]);
  view.querySelector(".contents [aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (shown !== null) scrollTo(place?.across ?? 0, place?.top ?? 0);
  shown = hash;
}

// If the focus was lost, give it to the first control that has one of the keys, or else to the view's heading.
function refocus(view, keys) {
  const isShown = (node) => node.getClientRects().length > 0;
  if (document.activeElement !== document.body && isShown(document.activeElement)) return;
  const controls = [...view.querySelectorAll(FOCUSABLE)];
  const control = keys.map((key) => key && controls.find((node) => keyOf(node) === key && isShown(node))).find(Boolean);
  (control ?? Object.assign(view.querySelector("h1"), { tabIndex: -1 })).focus();
}

// A mark in a figure has no words of its own, for a tooltip or a screen reader.
for (const link of document.querySelectorAll("svg a")) {
  const title = document.createElementNS(link.namespaceURI, "title");
  const query = new URLSearchParams(link.href.baseVal.split("?")[1]);
  title.textContent = `Trials: ${["model", "domain", "mode"].map((name) => query.get(name)).filter(Boolean).join(", ")}`;
  link.prepend(title);
}

// A row's one link is there for the keyboard. A click may land anywhere in the row.
document.addEventListener("click", (event) => {
  const link = event.target.closest("tbody tr")?.querySelector("a");
  if (!link || event.target.closest("a") || !getSelection().isCollapsed) return;
  link.focus({ preventScroll: true });
  link.click();
});
addEventListener("hashchange", () => route());
history.scrollRestoration = "manual";
route();
