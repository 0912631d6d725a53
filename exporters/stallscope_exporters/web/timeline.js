// One lane for each kind of rank. The axis ends at the last step's opening, as a hang would otherwise fill all of it.
const LAST_STEP_AT = 90, STILL_SECONDS = 2;

function timeline(diagnosis, cause) {
  const ranks = diagnosis.processes.filter((process) => process.roles.includes("worker"));
  const times = ranks.flatMap((rank) => rank.recent_steps.map((step) => step.opened));
  if (!times.length) return [];
  const start = times.reduce((a, b) => Math.min(a, b)), end = times.reduce((a, b) => Math.max(a, b));
  const x = (time) => (end > start ? (time - start) / (end - start) : 1) * LAST_STEP_AT;
  const parted = cause?.divergence, sideOf = (rank) => parted?.sides.find((each) => each.processes.includes(rank.name));
  const likeness = (rank) =>
    [parted?.sides.indexOf(sideOf(rank)), rank.recent_steps.at(-1)?.kind, diagnosis.taken - rank.last_progress > STILL_SECONDS];
  const legend = parted ? ` Red: the first divergence, at operation ${parted.number} of group ${parted.group}.` : "";
  return [
    make("h2", {}, "Steps"),
    alike(ranks, cause, likeness).map((group) => lane(group, sideOf(group[0]), x, diagnosis.taken, cause)),
    make("p", { class: "dim" }, `The ${duration(end - start)} up to the last step. Blue: real steps. Grey: dummy steps.${legend}`),
  ];
}

function lane(group, side, x, now, cause) {
  const [rank] = group, steps = rank.recent_steps;
  const mark = (at, text) => make("line", { x1: `${at}%`, x2: `${at}%`, y1: 0, y2: "100%", class: "divergence" }, make("title", {}, text));
  const bars = steps.map((step, index) => {
    const left = x(step.opened), width = (steps[index + 1] ? x(steps[index + 1].opened) : 100) - left;
    return make("rect", { x: `${left}%`, y: 4, width: `${width}%`, height: 18, class: step.kind },
      make("title", {}, `Step ${step.step}: ${step.kind}, ${counted(step.tokens, "token")}`));
  });
  const index = steps.findIndex((step) => step.step === side?.step);
  const left = index < 0 ? 0 : x(steps[index].opened), right = steps[index + 1] ? x(steps[index + 1].opened) : 100;
  return make("div", { class: "lane" },
    make("span", {}, names(namesOf(group), cause)),
    make("svg", { role: "img", "aria-label": `The latest steps of ${rank.name}` }, bars,
      index >= 0 && mark(side.opens_step ? left : left + 0.8 * (right - left), side.operation ?? "never issues it"),
      side && steps.length > 0 && side.step < steps[0].step && mark(0.5, `Earlier, in step ${side.step}`)),
    make("span", { class: "dim" }, steps.length > 0 && `step ${steps.at(-1).step}, `, `last moved ${duration(now - rank.last_progress)} ago`));
}
