// Naming, ordering and folding processes, so that 64 ranks read like two.
const FOLDED_ABOVE = 8;
const isCulprit = (name, cause) => Boolean(cause?.culprits.includes(name));
const culpritsFirst = (items, cause, nameOf) =>
  [...items].sort((a, b) => nameOf(b).some((name) => isCulprit(name, cause)) - nameOf(a).some((name) => isCulprit(name, cause)));

// As in "rank0–16, rank18–63".
function names(list, cause) {
  const runs = [];
  for (const name of list) {
    const [, stem, digits] = name.match(/^(.*?)(\d*)$/s), last = runs.at(-1), culprit = isCulprit(name, cause);
    if (digits && last?.stem === stem && last.culprit === culprit && last.end + 1 === Number(digits)) last.end += 1;
    else runs.push({ name, stem, culprit, start: digits ? Number(digits) : NaN, end: digits ? Number(digits) : NaN });
  }
  const text = (run) => run.end - run.start > 1 ? `${run.name}–${run.end}` : run.end > run.start ? `${run.name}, ${run.stem}${run.end}` : run.name;
  return runs.map((run, index) => [index ? ", " : "", make("span", { class: run.culprit && "culprit" }, text(run))]);
}

// Lists of processes that `likeness` cannot tell apart, with the culprits' first. A few are never folded.
function alike(processes, cause, likeness) {
  const groups = new Map();
  for (const each of processes) {
    const key = processes.length > FOLDED_ABOVE ? JSON.stringify([isCulprit(each.name, cause), likeness(each)]) : each.name;
    groups.set(key, [...(groups.get(key) ?? []), each]);
  }
  return culpritsFirst(groups.values(), cause, namesOf);
}

const namesOf = (processes) => processes.map((each) => each.name);
