// One trial beside another of the same task, or its twin, with a row for each step of the SOP.

const SIGNS = { good: "\u2713", odd: "?", bad: "\u2717" };
const FOLDED = new Set(["system", "instruction"]);
const LONG = 700; // characters, past which any text starts folded
const ALONE = "none";

function eventCard(event) {
  const head = [
    event.mark && el("span", { className: "sign", ariaHidden: "true" }, SIGNS[event.mark]),
    el("span", { className: "title" }, event.title),
    event.note && el("span", { className: "why" }, event.note),
  ];
  const parts = [event.body && el("pre", {}, event.body), event.result && el("pre", { className: "result" }, event.result)];
  const className = `event ${event.kind} ${event.mark}`;
  const size = event.body.length + event.result.length;
  if (size <= (FOLDED.has(event.kind) ? 80 : LONG)) return el("div", { className }, el("div", { className: "head" }, head), parts);
  const gist = el("span", { className: "gist" }, (event.body || event.result).slice(0, 200));
  return el("details", { className }, el("summary", { className: "head" }, head, gist), parts);
}

function trialName(trial, from) {
  const repeated = trial.task.some((other) => other.repeat > 0);
  return [trial.twin_of !== null && "twin", trial.model !== from.model && trial.model, trial.mode, repeated && `repeat ${trial.repeat}`].filter(Boolean).join(", ");
}

function sideHead(trial, trace, from) {
  const lines = [
    trial.cause && `Cause of failure: ${causeWords(trial.cause)}.`,
    trial.strict_miss && trial.strict_miss !== trial.cause && `Not strictly adherent: ${causeWords(trial.strict_miss)}.`,
    !trace.hasTranscript && "This file has the trial's record, and no transcript.",
  ];
  const fault = trace.sections.find((section) => section.events.some((event) => event.mark === "bad"));
  const jump = fault && el("button", { className: "jump", type: "button" }, `First fault: ${fault.title}`);
  jump?.addEventListener("click", () => document.getElementById(`step-${fault.step}`).scrollIntoView());
  return el(
    "div",
    {},
    jump ? el("p", {}, jump) : null,
    lines.filter(Boolean).map((line) => el("p", {}, line)),
    el("p", { className: "note" }, [`coverage: ${percent(trial.coverage)}`, ...trace.facts].map((fact) => el("span", { className: "fact" }, fact))),
  );
}

// The mode of the comparison, else the baseline, else any other mode of this model.
function defaultOther(trial, query) {
  const modes = [query.against, settings.baseline, ...trial.task.map((other) => other.mode)];
  return modes.filter((mode) => mode !== trial.mode).map((mode) => counterpart(trial, mode)).find(Boolean);
}

function stepRows(sides, traces) {
  const titles = new Map(traces.toReversed().flatMap((trace) => trace.sections.map((section) => [section.step, section.title])));
  return [...titles.keys()].sort((a, b) => a - b).map((step) => {
    const events = traces.map((trace) => trace.sections.find((section) => section.step === step)?.events ?? []);
    const isPair = sides[0].task_id !== sides.at(-1).task_id;
    const cells = events.map((own, side) => {
      const cards = own.filter((event) => isPair || event.kind !== "outputs").map(eventCard);
      const cell = el("div", { className: "side" }, cards.length ? cards : el("p", { className: "note" }, "Nothing at this step."));
      cell.dataset.name = trialName(sides[side], sides[0]);
      return cell;
    });
    // These belong to the task, so they stand once.
    const outputs = !isPair && events.flat().find((event) => event.kind === "outputs");
    return el(
      "section",
      { className: "step", id: `step-${step}` },
      el("h3", {}, titles.get(step)),
      outputs ? el("p", { className: "gives" }, outputs.title, outputs.body.split("\n").map((line) => el("code", {}, `${line} `))) : null,
      el("div", { className: "sides" }, cells),
    );
  });
}

// What differs between a trial and its partner, with the trial on the left.
function twinTable(trial, query) {
  const isTwin = trial.twin_of !== null;
  const side = (name, heading, place) => ({ name, heading, unit: "text", text: (row) => row[place], cell: (row) => el("pre", {}, row[place]) });
  const columns = [
    { name: "what", heading: "What differs", unit: "name", text: (row) => row[0] },
    side("left", trial.task_id, isTwin ? 2 : 1),
    side("right", trial.partner.task_id, isTwin ? 1 : 2),
  ];
  const rows = sorted((isTwin ? trial : trial.partner).differences, columns, query.order);
  const table = tableElement(columns, rows, query.order, (order) => go("trace", { ...query, order }));
  return el("div", { id: "differences" }, table, el("p", { className: "toolbar" }, exportButtons("differences", columns, rows)));
}

async function traceView(query) {
  const trials = await loadTrials();
  const { trial: id, beside, order, ...filters } = query;
  const trial = trials[Number.parseInt(id)];
  if (!trial) return [el("h1", {}, "No such trial"), button("All trials", "#trials")];
  const siblings = [...trial.task, trial.partner].filter((other) => other && other !== trial);
  const other = beside === ALONE ? null : (siblings.find((one) => String(one.id) === beside) ?? defaultOther(trial, query));
  const sides = other ? [trial, other] : [trial];
  const traces = await Promise.all(sides.map(loadTrace));

  const { outcome } = scoring(query);
  const [found] = listed(trials, filters);
  const place = found.indexOf(trial);
  const move = (words, to) => button(words, place >= 0 && found[to] && address("trace", { ...filters, trial: found[to].id }));
  const options = siblings.map((one) => [String(one.id), `${trialName(one, trial)}: ${outcome(one)}`]);
  const unfold = action("Unfold all", () => {
    const open = unfold.textContent === "Unfold all";
    for (const details of document.querySelectorAll("#trace details")) details.open = open;
    unfold.textContent = open ? "Fold all" : "Unfold all";
  });
  return [
    el("h1", {}, `Task ${trial.task_id}`),
    el("p", { className: "lead" }, `${trial.domain}, by ${trial.model}`),
    el(
      "div",
      { className: "toolbar" },
      button("Back to the list", address("trials", { ...filters, page: place < 0 ? null : Math.floor(place / PAGE) + 1 })),
      move("Previous", place - 1),
      place >= 0 && `${count(place + 1)} of ${count(found.length)}`,
      move("Next", place + 1),
      unfold,
      trial.partner && other !== trial.partner
        ? button(`Beside its ${trial.twin_of === null ? "twin" : "original"}`, address("trace", { ...query, beside: trial.partner.id }))
        : null,
      siblings.length > 0 &&
        choice("beside", "Beside", [[ALONE, "nothing"], ...options], other ? String(other.id) : ALONE, (value) => go("trace", { ...query, beside: value })),
    ),
    other && other === trial.partner && twinTable(trial, query),
    el("div", { className: "sides names" }, sides.map((one) => el("h2", {}, trialName(one, trial), " ", badge(outcome(one))))),
    el("div", { className: "sides heads" }, sides.map((one, side) => sideHead(one, traces[side], trial))),
    ...stepRows(sides, traces),
  ];
}
