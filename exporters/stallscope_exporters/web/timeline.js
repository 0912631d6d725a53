// One lane for each kind of rank. The axis ends at the last step's opening, as a hang would otherwise fill all of it.
const LAST_STEP_AT = 90, STILL_SECONDS = 2;
const PAUSE = { stepsLong: 10, leastSeconds: 1, mostSeconds: 10 };

function timeline(diagnosis, cause, isCurrent) {
  const ranks = diagnosis.processes.filter((process) => process.roles.includes("worker"));
  if (!ranks.some((rank) => rank.recent_steps.length)) return [];
  const axis = timeAxis(ranks);
  const parted = cause?.divergence, sideOf = (rank) => parted?.sides.find((side) => side.processes.includes(rank.name));
  const likeness = (rank) =>
    [parted?.sides.indexOf(sideOf(rank)), rank.recent_steps.at(-1)?.kind, diagnosis.taken - rank.last_progress > STILL_SECONDS];
  const groups = alike(ranks, cause, likeness);
  // "Ago" is true only of a reading of this moment.
  const lastMoved = (group) => isCurrent ? `${range(group.map((rank) => rank.last_progress && diagnosis.taken - rank.last_progress), duration)} ago` :
    `at ${range(group.map((rank) => rank.last_progress), clock)}`;
  const legend = [
    `This shows the ${duration(axis.seconds)} up to the last step. Blue: real steps. Grey: dummy steps.`,
    axis.pauses.length > 0 && `Dotted, and not to scale: no step began for ${range(axis.pauses, duration)}.`,
    parted && `Red: the first divergence, at collective ${parted.number} of group ${parted.group}.`,
    groups.length < ranks.length && "A row for several ranks shows the rank that has run the most steps.",
  ];
  return [
    make("h2", {}, "Steps"),
    groups.map((group) => lane(group, sideOf(group[0]), axis, lastMoved(group), cause)),
    make("p", { class: "dim" }, present(legend).join(" ")),
  ];
}

// The journal says when a step began, and not when it ended. So an interval that is far longer than the usual one is
// not drawn as a step, but as a pause after it. A pause of all ranks is shortened on the axis.
function timeAxis(ranks) {
  const ascending = (numbers) => numbers.sort((a, b) => a - b);
  const intervalsOf = (times) => times.slice(1).map((time, index) => time - times[index]);
  const openings = ranks.map((rank) => rank.recent_steps.map((step) => step.opened));
  const intervals = ascending(openings.flatMap(intervalsOf));
  const median = intervals[Math.floor((intervals.length - 1) / 2)] || PAUSE.leastSeconds;
  const longestStep = Math.min(PAUSE.mostSeconds, Math.max(PAUSE.leastSeconds, PAUSE.stepsLong * median));
  const usualStep = Math.min(median, longestStep);
  const times = ascending([...new Set(openings.flat())]), places = new Map([[times[0], 0]]);
  let length = 0;
  intervalsOf(times).forEach((interval, index) => {
    length += interval > longestStep ? 4 * usualStep : interval;
    places.set(times[index + 1], length);
  });
  const x = (time) => LAST_STEP_AT * (length ? places.get(time) / length : 1);
  // Where a step's bar begins and ends, in percent, and where the pause after it ends if there is one.
  function span(step, next) {
    const left = x(step.opened), right = next ? x(next.opened) : 100;
    const isPause = (next?.opened ?? times.at(-1)) - step.opened > longestStep;
    return isPause ? { left, right: left + LAST_STEP_AT * usualStep / length, pauseEnd: right } : { left, right };
  }
  const pauses = openings.filter((own) => own.length).flatMap((own) => intervalsOf([...own, times.at(-1)])).filter((interval) => interval > longestStep);
  return { span, pauses, seconds: times.at(-1) - times[0] };
}

function lane(group, side, axis, lastMoved, cause) {
  const lastStep = (rank) => rank.recent_steps.at(-1)?.step;
  const drawn = group.reduce((most, rank) => lastStep(rank) > lastStep(most) ? rank : most), steps = drawn.recent_steps;
  const spans = steps.map((step, index) => axis.span(step, steps[index + 1]));
  const bars = spans.map(({ left, right, pauseEnd }, index) => [
    make("rect", { x: `${left}%`, y: 4, width: `${right - left}%`, height: 18, class: steps[index].kind },
      make("title", {}, `Step ${steps[index].step}: ${steps[index].kind}, ${counted(steps[index].tokens, "token")}`)),
    pauseEnd && make("line", { x1: `${right}%`, x2: `${pauseEnd}%`, y1: 13, y2: 13, class: "pause" }),
  ]);
  const mark = (at, text) => make("line", { x1: `${at}%`, x2: `${at}%`, y1: 0, y2: "100%", class: "divergence" }, make("title", {}, text));
  const parted = spans[steps.findIndex((step) => step.step === side?.step)];
  return make("div", { class: "lane" },
    make("span", {}, names(namesOf(group), cause)),
    make("svg", { role: "img", "aria-label": `The latest steps of ${drawn.name}` }, bars,
      parted && mark(parted.left + (side.opens_step ? 0 : 0.8) * (parted.right - parted.left), side.operation ?? "never issues it"),
      side && steps.length > 0 && side.step < steps[0].step && mark(0.5, `Earlier, in step ${side.step}`)),
    make("span", { class: "dim" }, steps.length > 0 && `step ${range(group.map(lastStep))}, `, `last progress ${lastMoved}`));
}
