const CALM = {
  healthy: "The ranks are in step.",
  starting: "vLLM is starting.",
  unknown: "stallscope cannot vouch for this deployment. The blind spots below say why.",
};
const counts = (values) => Object.entries(values).filter(([, n]) => n).map(([name, n]) => `${name} ${n}`).join(", ") || "-";
const fact = (label, ...text) => make("p", {}, make("b", {}, `${label}: `), text);

function finding(diagnosis, cause, isPast) {
  const [deployment] = diagnosis.deployments;
  if (!cause) {
    const hasStopped = diagnosis.status === "healthy" && deployment?.phase.startsWith("stop");
    const isPassing = diagnosis.status === "healthy" && !hasStopped && deployment?.phase !== "serving";
    return [make("h1", {}, hasStopped ? "vLLM was stopped." : CALM[diagnosis.status]), isPassing && fact("Phase", deployment.phase)];
  }
  const [first, ...more] = cause.summary.split(/(?<=\.) (?=In step |\S+ was seen in |The last RPC |This holds up )/);
  const canary = deployment?.canary;
  return [
    make("h2", {}, `${cause.deployment}: ${cause.verdict} (${cause.confidence})`, cause.known_bug && `, known bug ${cause.known_bug}`),
    make("h1", {}, first),
    fact("Culprit", cause.culprits.length ? names(cause.culprits, cause) : "not settled", ". ", more.join(" ")),
    cause.waiting.length > 0 && fact("Waiting", names(cause.waiting, cause)),
    canary && fact("Canary", `${canary.route} was ${canary.result} after ${duration(canary.seconds)}`, canary.detail && `: ${canary.detail}`, "."),
    cause.outlived && make("p", {}, "The ranks have finished steps since."),
    fact(isPast ? "The advice then" : "What to do", cause.advice),
    cause.divergence && sides(cause),
    cause.requests?.length > 0 && table(["request", "state", "age", "still for"],
      cause.requests.map((each) => [each.id, each.state, duration(each.age_seconds), duration(each.still_seconds)])),
    diagnosis.findings.slice(1).map((each) => make("p", { class: "dim" }, `Followed by ${each.verdict}: ${each.summary}`)),
  ];
}

function sides(cause) {
  const columns = culpritsFirst(cause.divergence.sides, cause, (side) => side.processes).map((side) => make("div", { class: "side" },
    make("h3", {}, names(side.processes, cause), `: ${side.operation ?? "does not issue it"}`), make("ol", {}, side.call_site.map((each) => frame(each)))));
  return make("div", { class: "columns" }, columns);
}

function events(diagnosis, cause) {
  const list = diagnosis.events ?? [], rows = [];
  for (const each of list) {
    const last = rows.at(-1);
    if (each.process && last?.ended) last.ended.push(each.process);
    else rows.push({ ...each, ended: each.process && [each.process] });
  }
  const words = (each) => ({
    incident_opened: ["It opened as ", badge(each.status)],
    status_changed: ["It turned ", badge(each.status), " ", each.detail],
    terminating: [make("b", {}, "stallscope ended the deployment"), each.detail && `, since ${each.detail}`],
    process_ended: each.ended && [names(each.ended, cause), " ended"],
    incident_closed: `It closed: ${each.detail}`,
  })[each.event] ?? each.event;
  const later = (each) => each.stack_groups?.length > 0 && fold("Stacks of this hang", stackColumns({ ...diagnosis, stack_groups: each.stack_groups }, cause));
  const cells = rows.map((each) => [clock(each.time), `+${duration(each.time - list[0].time)}`, [words(each), later(each)]]);
  return rows.length ? [make("h2", {}, "Events"), table(["time", "after", "event"], cells)] : [];
}

function processes(diagnosis, cause) {
  const headings = ["process", "waits for", "now", "steps", "collectives", "host and PID"];
  const cells = (each) => [
    names([each.name], cause), names(each.waits_for, cause), each.activity, counts(each.steps), counts(each.collectives), `${each.host} ${each.pid ?? ""}`,
  ];
  const likeness = (each) => [each.roles, each.waits_for, cause ? each.activity : each.activity.replace(/\d+/g, "")];
  const groups = alike(diagnosis.processes, cause, likeness);
  const hosts = (group) => new Set(group.map((each) => each.host)).size;
  const rows = groups.map((group) => group.length === 1 ? cells(group[0]) :
    [names(namesOf(group), cause), ...cells(group[0]).slice(1, -1), `${group.length} alike, on ${counted(hosts(group), "host")}`]);
  const all = groups.length < diagnosis.processes.length && fold(`All ${diagnosis.processes.length} processes`, table(headings, diagnosis.processes.map(cells)));
  return rows.length ? [make("h2", {}, "Who waits for whom"), table(headings, rows), all] : [];
}

function caveats(diagnosis) {
  const patches = diagnosis.patches.filter((patch) => patch.state !== "not_needed");
  const bugs = (diagnosis.deployments[0]?.known_bugs ?? []).filter((each) => each.exposure !== "patched");
  const part = (title, lines) => lines.length > 0 && [make("h2", {}, title), lines.map((line) => make("p", {}, line))];
  return [
    part("Patches", patches.map((patch) => `${patch.id} is ${patch.state}: ${patch.reason}.`)),
    part("Blind spots", diagnosis.blind_spots),
    bugs.length > 0 && fold(`${counted(bugs.length, "known bug")} that this release and config may have`, table(["bug", "exposure", "signs", "what to do"],
      bugs.map((each) => [each.id, each.exposure, [each.signs, make("span", { class: "dim" }, ` (${each.basis})`)], each.workaround]))),
  ];
}

function incidents(list) {
  const state = (each) => (each.closed ? `closed after ${duration(each.closed - each.opened)}` : "open") + (each.terminated ? "; ended by stallscope" : "");
  const rows = list.map((each) => [
    make("a", { href: `?${new URLSearchParams({ incident: each.id })}` }, clock(each.opened)), each.deployment, each.verdict, state(each), each.summary,
  ]);
  return [make("h2", {}, "Incidents"), rows.length ? table(["opened", "deployment", "verdict", "state", "summary"], rows) : "None."];
}
