// One lane for each rank. The axis ends at the last step's opening, as a hang would otherwise fill all of it.
const LANE = 30, LEFT = 80, RIGHT = 930, TAIL = 70, WIDTH = 1200;

function timeline(diagnosis, cause) {
  const ranks = diagnosis.processes.filter((process) => process.roles.includes("worker"));
  const times = ranks.flatMap((rank) => rank.recent_steps.map((step) => step.opened));
  if (!times.length) return [];
  const start = Math.min(...times), end = Math.max(...times);
  const x = (time) => LEFT + (end > start ? (time - start) / (end - start) : 1) * (RIGHT - LEFT);
  const bottom = ranks.length * LANE + 16, parted = cause?.divergence;
  const legend = parted ? `. Red: the first divergence, at operation ${parted.number} of group ${parted.group}` : "";
  return [
    make("h2", {}, "Steps"),
    make("svg", { viewBox: `0 0 ${WIDTH} ${bottom + 4}`, role: "img", "aria-label": "The latest steps of each rank" },
      ranks.map((rank, index) => lane(rank, index * LANE, x, diagnosis.taken, cause)),
      make("text", { x: LEFT, y: bottom, class: "axis" }, `${duration(end - start)} before the last step`),
      make("text", { x: RIGHT, y: bottom, class: "axis" }, "last step")),
    make("p", { class: "dim" }, `Blue: real steps. Grey: dummy steps${legend}.`),
  ];
}

function lane(rank, top, x, now, cause) {
  const steps = rank.recent_steps, y = top + 18;
  const side = cause?.divergence?.sides.find((each) => each.processes.includes(rank.name));
  const bars = steps.map((step, index) => {
    const left = x(step.opened), next = steps[index + 1];
    const width = Math.max(1, (next ? x(next.opened) : RIGHT + TAIL) - left - 1);
    const at = side?.opens_step ? left : left + width * 0.8;
    return [
      make("rect", { x: left, y: top + 4, width, height: LANE - 10, rx: 2, class: step.kind },
        make("title", {}, `Step ${step.step}: ${step.kind}, ${step.tokens} tokens`)),
      width > 10 + 7 * String(step.step).length && make("text", { x: left + 5, y, class: "number" }, step.step),
      side?.step === step.step && make("line", { x1: at, x2: at, y1: top, y2: top + LANE - 2, class: "divergence" },
        make("title", {}, side.operation ?? "never issues it")),
    ];
  });
  const passed = side && steps.length && side.step < steps[0].step;
  return make("g", { class: "lane" },
    make("text", { x: 0, y, class: cause?.culprits.includes(rank.name) && "culprit" }, rank.name),
    bars,
    passed && make("line", { x1: LEFT - 8, x2: LEFT - 8, y1: top, y2: top + LANE - 2, class: "divergence" },
      make("title", {}, `Earlier, in step ${side.step}`)),
    make("text", { x: RIGHT + TAIL + 10, y, class: "axis" }, `last moved ${duration(now - rank.last_progress)} ago`));
}
