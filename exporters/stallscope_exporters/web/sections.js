const CALM = {
  healthy: "The ranks are in step.",
  starting: "vLLM is starting.",
  unknown: "stallscope cannot tell whether this deployment is healthy. The blind spots below say why.",
};
const fact = (label, ...text) => make("p", {}, make("b", {}, `${label}: `), text);

// `isCurrent` is false for a stored incident, and while the sidecar does not answer.
function lostReplicas({ lost_replicas: lost = [], replicas }) {
  const all = Object.keys(replicas).length;
  return lost.length > 0 && fact("Replicas", `${all - lost.length} of ${all} are left, since rescue has given up the others. Restart vLLM to get them back.`);
}

function finding(diagnosis, cause, isCurrent) {
  const [deployment] = diagnosis.deployments;
  const readiness = isCurrent && deployment?.ready === false && fact("Traffic", "/ready answers 503, so load balancers send it no new requests.");
  if (!cause) {
    if (!isCurrent) return make("h1", {}, "The state of vLLM is not known.");
    if (!deployment) {
      const isMisnamed = diagnosis.blind_spot_details.some((spot) => spot.code === "no_such_deployment");
      return [make("h1", {}, isMisnamed ? "stallscope sees no deployment with that name." : "stallscope sees no vLLM."), diagnosis.blind_spots.map((text) => make("p", {}, text))];
    }
    const hasStopped = diagnosis.status === "healthy" && deployment.phase.startsWith("stop");
    const isPassing = diagnosis.status === "healthy" && !hasStopped && deployment.phase !== "serving";
    const headline = hasStopped ? "vLLM was stopped." : CALM[diagnosis.status] ?? `vLLM is ${diagnosis.status}.`;
    return [make("h1", {}, headline), isPassing && fact("Phase", deployment.phase), lostReplicas(deployment), readiness];
  }
  const [first, ...more] = cause.summary.split(/(?<=\.) (?=[A-Z]|[a-z]+\d+ )/);
  const canary = deployment?.canary;
  return [
    make("h2", {}, `${cause.deployment}: ${cause.verdict} (${cause.confidence})`, cause.known_bug && `, known bug ${cause.known_bug}`,
      cause.fingerprint && `, fingerprint ${cause.fingerprint}`, !isCurrent && `, as of ${clock(diagnosis.taken)}`),
    make("h1", {}, first),
    fact("Culprit", cause.culprits.length ? names(cause.culprits, cause) : "not known", ". ", more.join(" ")),
    cause.waiting.length > 0 && fact("Waiting", names(cause.waiting, cause)),
    readiness,
    canary && fact("Canary", `${canary.route} was ${canary.result} after ${duration(canary.seconds)}`, canary.detail && `: ${canary.detail}`, "."),
    cause.outlived && make("p", {}, "The ranks have finished more steps since then, so this does not explain a later stall."),
    fact(isCurrent ? "What to do" : "The advice at the time", withLinks(cause.advice)),
    cause.divergence && sides(cause),
    cause.requests.length > 0 && requests(cause.requests),
    diagnosis.findings.slice(1).map((other) => make("p", { class: "dim" }, `Also found, ${other.verdict}: ${other.summary}`)),
  ];
}

function requests(list) {
  const isOfStep = "scheduled_tokens" in list[0];
  const stalled = (request) => [request.id, request.state, duration(request.age_seconds), duration(request.still_seconds)];
  const scheduled = (request) => [request.id, request.replica, request.state, request.prompt_tokens ?? "-", request.computed_tokens ?? "-",
    request.scheduled_tokens, Object.entries(request.sampling_params ?? {}).map(([name, value]) => `${name}=${value}`).join(", ") || "-"];
  const rows = list.map(isOfStep ? scheduled : stalled);
  const listing = table(isOfStep ? ["request at fault", "replica", "state", "prompt", "computed", "scheduled", "sampling"] : ["request", "state", "age", "stuck for"], rows);
  return rows.length > SHOWN_REQUESTS ? fold(`${rows.length} requests`, listing) : listing;
}

function sides(cause) {
  const columns = culpritsFirst(cause.divergence.sides, cause, (side) => side.processes).map((side) => make("div", { class: "side" },
    make("h3", {}, names(side.processes, cause), `: ${side.operation ?? "never issues it"}`), make("ol", {}, side.call_site.map((caller) => frame(caller)))));
  return make("div", { class: "columns" }, columns);
}

function events(list, diagnosis, cause) {
  const rows = [];
  for (const event of list) {
    const last = rows.at(-1);
    if (event.process && last?.ended) last.ended.push(event.process);
    else rows.push({ ...event, ended: event.process && [event.process] });
  }
  const words = (event) => ({
    incident_opened: ["The incident opened as ", badge(event.status)],
    status_changed: ["The status changed to ", badge(event.status), " ", event.detail],
    terminating: [make("b", {}, "stallscope killed the deployment"), event.detail && `, because ${event.detail}`],
    replica_killed: [make("b", {}, "stallscope killed"), ` ${event.detail}`],
    requests_moved: event.detail,
    requests_failed: event.detail,
    wrong_answers_stopped: event.detail,
    process_ended: event.ended && [names(event.ended, cause), " exited"],
    termination_refused: [make("b", {}, "stallscope did not kill the deployment"), `: ${event.detail}`],
    termination_failed: [make("b", {}, "stallscope could not kill the deployment"), `: ${event.detail}`],
    restarted: "The deployment was restarted",
    incident_closed: `The incident closed: ${event.detail}`,
  })[event.event] ?? [event.event, event.detail && `: ${event.detail}`];
  const later = (event) => event.stack_groups.length > 0 && fold("Stacks of this hang", stackColumns({ ...diagnosis, stack_groups: event.stack_groups }, cause));
  const rescued = (event) => event.requests?.length > 0 && fold("Request ids", make("p", {}, event.requests.join(", ")));
  const cells = rows.map((event) => [clock(event.time), `+${duration(event.time - list[0].time)}`, [words(event), later(event), rescued(event)]]);
  return rows.length ? [make("h2", {}, "Events"), table(["time", "after", "event"], cells)] : [];
}

// By process, whom it waits for in the end: {targets, note}.
//
// `waits_for` alone would mislead. It is empty for ranks that wait in one collective and disagree on what it is, and
// otherwise holds only the next link of a chain of waits, which is mostly an innocent rank.
function finalWaits(processes, cause) {
  const waits = new Map(processes.map((process) => [process.name, { targets: process.waits_for }]));
  if (!cause?.culprits.length || cause.outlived) return waits;
  const sides = cause.divergence?.sides ?? [];
  const members = sides.flatMap((side) => side.processes);
  const held = new Set([...cause.culprits, ...cause.waiting]);
  for (let size = 0; size < held.size;) {
    size = held.size;
    for (const process of processes) if (process.waits_for.some((name) => held.has(name))) held.add(process.name);
  }
  for (const { name, waits_for: next, alive } of processes) {
    if (!alive || !held.has(name)) continue;
    if (!isCulprit(name, cause)) {
      waits.set(name, { targets: cause.culprits });
    } else if (!next.length && members.includes(name)) {
      const others = sides.filter((side) => !side.processes.includes(name)).flatMap((side) => side.processes);
      waits.set(name, { targets: [], note: others.length > 0 && ["disagrees with ", names(others, cause)] });
    }
  }
  return waits;
}

function processes(diagnosis, cause) {
  const waits = finalWaits(diagnosis.processes, cause);
  const inTheEnd = (group) => {
    const targets = new Set(group.flatMap(({ name }) => waits.get(name).targets)), { note } = waits.get(group[0].name);
    return [names([...targets], cause), note && make("span", { class: "dim" }, " ", note)];
  };
  const place = (group) => group.length === 1 ? present([group[0].host, group[0].pid, group[0].node && `on ${group[0].node}`]).join(" ") :
    `${group.length} processes on ${counted(new Set(group.map((process) => process.host)).size, "host")}`;
  const row = (group, waitsFor) => [
    names(namesOf(group), cause), waitsFor, textRange(group.map((process) => process.activity)),
    counterRanges(group.map((process) => process.steps)), counterRanges(group.map((process) => process.collectives)), place(group),
  ];
  const headings = (waitsFor) => ["process", waitsFor, "doing", "steps", "collectives", "host and PID"];
  // Processes fold if they differ only in numbers. During an incident, it matters which rank they wait for.
  const withoutNumbers = (text) => text.replace(/\d+/g, "0");
  const likeness = (process) => {
    const waitsFor = make("p", {}, inTheEnd([process])).textContent;
    return [process.roles, withoutNumbers(process.activity), cause && waitsFor.includes("rank") ? waitsFor : withoutNumbers(waitsFor)];
  };
  const groups = alike(diagnosis.processes, cause, likeness);
  const unfolded = groups.length < diagnosis.processes.length && fold(`All ${diagnosis.processes.length} processes`,
    table(headings("waits directly for"), diagnosis.processes.map((process) => row([process], names(process.waits_for, cause)))));
  const rows = groups.map((group) => row(group, inTheEnd(group)));
  return rows.length ? [make("h2", {}, "Who waits for whom"), table(headings("waits for"), rows), unfolded] : [];
}

function caveats(diagnosis) {
  if (!diagnosis.deployments.length) return [];
  const patches = diagnosis.patches.filter((patch) => patch.state !== "not_needed");
  const bugs = diagnosis.deployments[0].known_bugs.filter((bug) => bug.exposure !== "patched");
  const part = (title, lines) => lines.length > 0 && [make("h2", {}, title), lines.map((line) => make("p", {}, line))];
  const bugRow = (bug) => [bug.id, bug.exposure, [bug.signs, make("span", { class: "dim" }, ` (${bug.basis})`)], withLinks(`${bug.workaround} ${bug.link}`)];
  return [
    part("Patches", patches.map((patch) => `${patch.id} is ${patch.state}: ${patch.reason}.`)),
    part("Blind spots", diagnosis.blind_spots),
    bugs.length > 0 && fold(`${counted(bugs.length, "known bug")} that this release and config may have`,
      table(["bug", "exposure", "signs", "what to do"], bugs.map(bugRow))),
  ];
}

function incidents(list, { offset, size, total }) {
  const state = (incident) => (incident.closed ? `closed after ${duration(incident.closed - incident.opened)}` : "open") + (incident.terminated ? "; killed by stallscope" : "");
  const rows = list.map((incident) => [
    make("a", { href: `?${new URLSearchParams({ incident: incident.id })}` }, clock(incident.opened)),
    incident.deployment, [incident.verdict, incident.fingerprint && make("span", { class: "dim" }, ` ${incident.fingerprint}`)], state(incident), incident.summary,
  ]);
  const turn = (label, to, isPossible) => make("button", { type: "button", "data-offset": to, disabled: !isPossible && "disabled" }, label);
  return [
    make("h2", {}, "Incidents"),
    (total > size || offset > 0) && make("p", { class: "paging" }, turn("Newer", Math.max(0, offset - size), offset > 0),
      turn("Older", offset + size, offset + size < total), rows.length > 0 && `${offset + 1}–${offset + rows.length} of ${total}`),
    rows.length ? table(["opened", "deployment", "cause", "state", "summary"], rows) : "None.",
  ];
}
