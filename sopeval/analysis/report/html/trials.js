// The list of trials. Its filters live in the address, so Back and bookmarks work.

const PAGE = 50;
const FACETS = { model: "Model", domain: "Domain", mode: "Mode", outcome: "Outcome", cause: "Cause", status: "Status" };
const CHANGES = { gained: "gained", lost: "lost", same: "no change", unpaired: "no pair" };

// How a trial's grounded success differs from its counterpart's.
function change(trial, against) {
  const other = counterpart(trial, against);
  const unscored = (one) => !one || one.outcome === "error" || one.coverage === null;
  if (unscored(trial) || unscored(other)) return "unpaired";
  const [now, before] = [trial, other].map((one) => one.outcome === "grounded");
  return now === before ? "same" : now ? "gained" : "lost";
}

// The trials that pass every filter but `except`.
function matching(trials, query, except) {
  const facets = Object.keys(FACETS).filter((name) => query[name] && name !== except);
  const words = (query.find ?? "").trim().toLowerCase();
  const wanted = query.against && except !== "change" && query.change;
  return trials.filter(
    (trial) =>
      trial.twin_of === null &&
      facets.every((name) => trial[name] === query[name]) &&
      trial.mode !== query.against &&
      (!wanted || change(trial, query.against) === wanted) &&
      (!words || [trial.task_id, ...trial.path].some((text) => text.toLowerCase().includes(words))),
  );
}

// In a comparison the tasks that moved come first, since they are the lift.
function listed(trials, query) {
  const found = matching(trials, query);
  if (!query.against) return found;
  const changes = found.map((trial) => change(trial, query.against));
  return Object.keys(CHANGES).flatMap((kind) => found.filter((_, index) => changes[index] === kind));
}

function tally(values) {
  const counts = new Map();
  for (const value of values) if (value !== null) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function filters(trials, query) {
  const set = (name) => (value) => go("trials", { ...query, [name]: value, page: null });
  const counted = (name, title, counts, values, words) => {
    const options = values.map((value) => [value, `${words(value)} (${count(counts.get(value) ?? 0)})`]);
    return choice(name, title, [["", "all"], ...options], query[name], set(name));
  };
  const facets = Object.entries(FACETS).map(([name, title]) => {
    const counts = tally(matching(trials, query, name).map((trial) => trial[name]));
    const values = [...new Set([...counts.keys(), ...(query[name] ? [query[name]] : [])])].sort(byName);
    return counted(name, title, counts, values, name === "cause" ? causeWords : String);
  });
  const modes = [...new Set(trials.map((trial) => trial.mode))].filter((mode) => mode !== query.mode).sort(byName);
  const against = choice("against", "Against", [["", "no other mode"], ...modes.map((mode) => [mode, mode])], query.against, set("against"));
  const changes = query.against && tally(matching(trials, query, "change").map((trial) => change(trial, query.against)));
  const find = el("input", { name: "find", type: "search", value: query.find ?? "", placeholder: "task id or tool" });
  find.addEventListener("change", () => set("find")(find.value));
  return el(
    "div",
    { className: "filters" },
    facets,
    against,
    changes ? counted("change", "Change", changes, Object.keys(CHANGES), (kind) => CHANGES[kind]) : null,
    el("label", {}, el("span", {}, "Find"), find),
  );
}

const causeWords = (cause) => settings.causes[cause] ?? cause;

function trialTable(shown, query, repeated) {
  const link = (trial) => el("a", { href: address("trace", { ...query, trial: trial.id }) }, trial.task_id);
  const moved = (kind) => el("span", { className: `change ${kind}` }, CHANGES[kind]);
  const columns = [
    ["Task", link],
    query.against && ["Change", (trial) => moved(change(trial, query.against))],
    [query.against && query.mode ? query.mode : "Outcome", badge],
    query.against && [query.against, (trial) => badge(counterpart(trial, query.against))],
    ...["model", "domain", "mode"].map((name) => !query[name] && [FACETS[name], (trial) => trial[name]]),
    repeated && ["Repeat", (trial) => String(trial.repeat), "count"],
    shown.some((trial) => trial.partner) && ["Twin", (trial) => (trial.partner ? badge(trial.partner) : "")],
    ["Coverage", (trial) => percent(trial.coverage), "rate"],
    ["Calls", (trial) => count(trial.path.length), "count"],
    ["Cause of failure", (trial) => causeWords(trial.cause ?? "")],
    query.against && [`Cause under ${query.against}`, (trial) => causeWords(counterpart(trial, query.against)?.cause ?? "")],
  ].filter(Boolean);
  const row = (tag, content) => el("tr", {}, columns.map((column) => el(tag, { className: column[2] ?? "name" }, content(column))));
  return el(
    "div",
    { className: "scroll" },
    el(
      "table",
      {},
      el("thead", {}, row("th", ([heading]) => heading)),
      el("tbody", {}, shown.map((trial) => row("td", ([, cell]) => cell(trial)))),
    ),
  );
}

async function trialsView(query) {
  const trials = (await loadTrials()).filter((trial) => trial.twin_of === null);
  if (query.against === query.mode) delete query.against;
  const found = listed(trials, query);
  const pages = Math.max(1, Math.ceil(found.length / PAGE));
  const page = Math.min(pages, Math.max(1, Number.parseInt(query.page) || 1));
  const turn = (words, to) => button(words, to >= 1 && to <= pages && address("trials", { ...query, page: to }));
  const chosen = [query.model, query.domain, query.mode, query.against && `against ${query.against}`].filter(Boolean).join(", ");
  const repeated = trials.some((trial) => trial.repeat > 0);
  return [
    el("h1", {}, "Trials"),
    el("p", { className: "lead" }, `${chosen || "All trials"}. Adherent is a coverage of at least ${percent(settings.threshold)}.`),
    filters(trials, query),
    el(
      "p",
      { className: "toolbar" },
      el("b", { id: "found" }, `${count(found.length)} of ${count(trials.length)} trials`),
      found.length < trials.length && el("a", { href: "#trials" }, "Clear the filters"),
      query.against ? el("span", { className: "note" }, `Gained: grounded here, and not under ${query.against}. Lost: the reverse.`) : null,
    ),
    found.length > 0 && trialTable(found.slice((page - 1) * PAGE, page * PAGE), query, repeated),
    pages > 1 && el("p", { className: "toolbar" }, turn("Previous", page - 1), `Page ${page} of ${count(pages)}`, turn("Next", page + 1)),
  ];
}
