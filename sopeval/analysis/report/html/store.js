// Unpack what pack.py wrote, each part when it is first needed.

const settings = JSON.parse(document.getElementById("settings").textContent);
const byName = new Intl.Collator("en", { numeric: true }).compare;

async function unpack(id) {
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

let listing, tables;

const loadTables = () => (tables ??= unpack("table-data"));

// Every trial. Each has its `id`, and `task`: all trials of its task, under any model and mode.
// The trials of a task and its twin are each other's `partner`.
function loadTrials() {
  listing ??= unpack("listing").then((columns) => {
    const names = Object.keys(columns);
    const tasks = new Map();
    const trials = columns.model.map((_, id) => {
      const trial = { id };
      for (const name of names) trial[name] = columns[name][id];
      const key = JSON.stringify([trial.domain, trial.task_id]);
      if (!tasks.has(key)) tasks.set(key, []);
      trial.task = tasks.get(key);
      trial.task.push(trial);
      return trial;
    });
    for (const twin of trials.filter((trial) => trial.original !== null)) {
      twin.partner = trials[twin.original];
      twin.partner.partner = twin;
    }
    return trials;
  });
  return listing;
}

// The same model's trial of the same task under `mode`: the same repeat if there is one.
function counterpart(trial, mode) {
  const others = trial.task.filter((other) => other.model === trial.model && other.mode === mode);
  return others.find((other) => other.repeat === trial.repeat) ?? others[0];
}

async function loadTrace(trial) {
  if (document.readyState === "loading") await new Promise((done) => addEventListener("DOMContentLoaded", done));
  const [block, place] = trial.place;
  const { texts, traces } = await unpack(`block-${block}`);
  const [facts, hasTranscript, sections] = traces[place];
  const read = (references) => references.map((reference) => texts[reference]);
  return {
    facts: read(facts),
    hasTranscript,
    sections: sections.map(([step, title, events]) => ({
      step,
      title,
      events: Array.from({ length: events.length / 6 }, (_, at) => {
        const [kind, title, body, result, mark, note] = read(events.slice(6 * at, 6 * at + 6));
        return { kind, title, body, result, mark, note };
      }),
    })),
  };
}
