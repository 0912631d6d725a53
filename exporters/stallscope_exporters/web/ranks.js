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
  for (const process of processes) {
    const key = processes.length > FOLDED_ABOVE ? JSON.stringify([isCulprit(process.name, cause), likeness(process)]) : process.name;
    groups.set(key, [...(groups.get(key) ?? []), process]);
  }
  return culpritsFirst(groups.values(), cause, namesOf);
}

const namesOf = (processes) => processes.map((process) => process.name);

// What a folded row shows for a number: the least and the greatest of its processes' values, as in "3–186".
function range(values, format = String) {
  const known = values.filter((value) => typeof value === "number");
  if (!known.length) return "-";
  const [least, greatest] = [Math.min(...known), Math.max(...known)].map((value) => format(value));
  return least === greatest ? least : `${least}–${greatest}`;
}

// The same for texts that differ only in their numbers.
function textRange(texts) {
  const pieces = texts.map((text) => text.split(/(\d+)/));
  const differs = (piece, index) => pieces.some((own) => own[index] !== piece);
  return pieces[0].map((piece, index) => differs(piece, index) ? range(pieces.map((own) => Number(own[index]))) : piece).join("");
}

// The same for counters by name, as in "real 3–186, dummy 2".
function counterRanges(counters) {
  const used = new Set(counters.flatMap((own) => Object.keys(own).filter((name) => own[name])));
  return [...used].map((name) => `${name} ${range(counters.map((own) => own[name] ?? 0))}`).join(", ") || "-";
}
