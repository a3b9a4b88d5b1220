// Show the view that the address names.

const BUILDERS = { trials: trialsView, trace: traceView };
const views = [...document.querySelectorAll(".view")];
const scrolled = new Map(); // by address, so that Back returns to the mark that was clicked

// Change a view's settings in place: no new entry in the history, and no jump to the top.
function go(view, query) {
  history.replaceState(null, "", address(view, query));
  scrolled.set(location.hash, scrollY);
  route();
}

async function route() {
  const hash = location.hash;
  const [asked, search] = hash.slice(1).split("?");
  const view = views.find((one) => one.id === asked) ?? views[0];
  const query = Object.fromEntries(new URLSearchParams(search));
  if (view.id in BUILDERS) {
    const content = await BUILDERS[view.id](query).catch((error) => [
      el("p", { className: "warning" }, `The trials cannot be read (${error.message}). The file may be cut short, or this browser older than 2023.`),
    ]);
    if (hash !== location.hash) return; // the reader has moved on
    const focused = view.contains(document.activeElement) && document.activeElement.name;
    view.replaceChildren(...content.filter(Boolean));
    if (focused) view.querySelector(`[name="${focused}"]`)?.focus({ preventScroll: true });
  }
  for (const one of views) one.hidden = one !== view;
  for (const tab of document.querySelectorAll("header nav a")) {
    tab.ariaCurrent = tab.hash === `#${view.id === "trace" ? "trials" : view.id}` ? "page" : null;
  }
  if (view.id === "tables") showTable(query.name);
  scrollTo(0, scrolled.get(hash) ?? 0);
}

function showTable(name) {
  const tables = [...document.querySelectorAll("#tables article")];
  const chosen = Math.max(0, tables.findIndex((table) => table.id === `table-${name}`));
  document.querySelectorAll(".contents a").forEach((tab, place) => {
    tab.ariaCurrent = place === chosen ? "page" : null;
    tables[place].hidden = place !== chosen;
  });
}

// A mark in a figure has no words of its own, for a tooltip or a screen reader.
for (const link of document.querySelectorAll("svg a")) {
  const title = document.createElementNS(link.namespaceURI, "title");
  title.textContent = `Trials: ${[...new URLSearchParams(link.href.baseVal.split("?")[1]).values()].join(", ")}`;
  link.prepend(title);
}

// A row's one link is there for the keyboard. A click may land anywhere in the row.
document.addEventListener("click", (event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest("tbody tr")?.querySelector("a")?.click();
});
addEventListener("hashchange", (event) => {
  scrolled.set(new URL(event.oldURL).hash, scrollY);
  route();
});
history.scrollRestoration = "manual";
route();
