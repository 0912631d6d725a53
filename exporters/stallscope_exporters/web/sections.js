const CALM = {
  healthy: "The ranks are in step.",
  starting: "vLLM is starting.",
  unknown: "stallscope cannot vouch for this deployment. The blind spots below say why.",
};
const INNERMOST_FRAMES = 8;
const counts = (values) => Object.entries(values).filter(([, n]) => n).map(([name, n]) => `${name} ${n}`).join(", ") || "-";
const named = (name, cause) => make("span", { class: cause?.culprits.includes(name) && "culprit" }, name);
const names = (list, cause) => list.map((name, index) => [index ? ", " : "", named(name, cause)]);

function finding(diagnosis, cause) {
  if (!cause) {
    const hasStopped = diagnosis.status === "healthy" && diagnosis.deployments[0]?.phase.startsWith("stop");
    return make("h1", {}, hasStopped ? "vLLM was stopped." : CALM[diagnosis.status]);
  }
  const [first, ...more] = cause.summary.split(/(?<=\.) (?=In step |\S+ was seen in |The last RPC |This holds up )/);
  return [
    make("h2", {}, `${cause.verdict} (${cause.confidence})`, cause.known_bug && `, known bug ${cause.known_bug}`),
    make("h1", {}, first),
    make("p", {}, make("b", {}, "Culprit: "), cause.culprits.length ? names(cause.culprits, cause) : "not settled", ". ", more.join(" ")),
    make("p", {}, make("b", {}, "What to do: "), cause.advice),
    diagnosis.findings.slice(1).map((each) => make("p", { class: "dim" }, `Followed by ${each.verdict}: ${each.summary}`)),
  ];
}

function processes(diagnosis, cause) {
  const rows = diagnosis.processes.map((each) => [
    named(each.name, cause), names(each.waits_for, cause), each.activity, counts(each.steps), counts(each.collectives),
    `${each.host} ${each.pid ?? ""}`,
  ]);
  const headings = ["process", "waits for", "now", "steps", "collectives", "host and PID"];
  return rows.length ? [make("h2", {}, "Who waits for whom"), table(headings, rows)] : [];
}

function stacks(diagnosis, cause) {
  const isFrontEnd = (name) => diagnosis.processes.find((each) => each.name === name).roles.join() === "frontend";
  const columns = diagnosis.stack_groups.filter((group) => !group.processes.every(isFrontEnd)).map((group) => {
    const frames = group.stack.map((frame, index) =>
      make("li", { class: index === group.parts_at && "parts", title: frame.file }, frame.function,
        make("span", { class: "dim" }, ` ${frame.file.split("/").pop()}:${frame.line}`),
        index === group.parts_at && "  ← the ranks part here"));
    const cut = Math.max(INNERMOST_FRAMES, (group.parts_at ?? 0) + 2);
    return make("div", {}, make("h3", {}, names(group.processes, cause)), make("ol", {}, frames.slice(0, cut)),
      frames.length > cut && make("details", {}, make("summary", {}, `${frames.length - cut} outer frames`), make("ol", {}, frames.slice(cut))));
  });
  return columns.length ? [make("h2", {}, "Stacks, innermost frame first"), make("div", { class: "columns" }, columns)] : [];
}

function schedulerOutputs(diagnosis, cause) {
  const byText = new Map();
  for (const each of diagnosis.processes.filter((process) => process.scheduler_output)) {
    const fields = Object.entries(each.scheduler_output).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
    const text = fields.filter((line) => !/: (\[\]|\{\}|null|false)$/.test(line)).join("\n");
    byText.set(text, [...(byText.get(text) ?? []), each.name]);
  }
  const columns = [...byText].map(([text, who]) => make("div", {}, make("h3", {}, names(who, cause)), make("pre", {}, text)));
  return columns.length ? [make("h2", {}, "Scheduler output"), make("div", { class: "columns" }, columns)] : [];
}

function caveats(diagnosis) {
  const patches = diagnosis.patches.filter((patch) => patch.state !== "not_needed");
  const part = (title, lines) => lines.length > 0 && [make("h2", {}, title), lines.map((line) => make("p", {}, line))];
  return [
    part("Patches", patches.map((patch) => `${patch.id} is ${patch.state}: ${patch.reason}.`)),
    part("Blind spots", diagnosis.blind_spots),
  ];
}

function incidents(list) {
  const rows = list.map((each) => [
    make("a", { href: `?${new URLSearchParams({ incident: each.id })}` }, new Date(each.opened * 1000).toLocaleString()),
    each.deployment, each.verdict, each.closed ? `closed after ${duration(each.closed - each.opened)}` : "open", each.summary,
  ]);
  return [make("h2", {}, "Incidents"), rows.length ? table(["opened", "deployment", "verdict", "state", "summary"], rows) : "None."];
}
