// Stacks, the scheduler's output and the GPUs.
const INNERMOST_FRAMES = 8, SHOWN_REQUESTS = 10, SHOWN_CULPRITS = 8;
const SOURCES = { "py-spy": "py-spy", probe: "the probe's own thread", exception: "its exception", "last collective": "its last collective's call site" };

const frame = (call, parts) => make("li", { class: parts && "parts", title: call.file }, call.function,
  make("span", { class: "dim" }, ` ${call.file.split("/").pop()}:${call.line}`), parts && "  ← the ranks diverge here");

function stackColumns(diagnosis, cause) {
  const byName = new Map(diagnosis.processes.map((process) => [process.name, process]));
  const matters = (name) => isCulprit(name, cause) || byName.get(name)?.roles.join() !== "frontend";
  const groups = culpritsFirst(diagnosis.stack_groups.filter((group) => group.processes.some(matters)), cause, (group) => group.processes);
  const columns = groups.map((group) => {
    const frames = group.stack.map((call, index) => frame(call, index === group.parts_at));
    const cut = Math.max(INNERMOST_FRAMES, (group.parts_at ?? 0) + 2);
    const sources = new Set(group.processes.map((name) => byName.get(name)?.stack_source).filter(Boolean));
    return make("div", {},
      make("h3", {}, names(group.processes, cause), sources.size > 0 && make("span", { class: "dim" }, ` from ${[...sources].map((source) => SOURCES[source] ?? source).join(" and ")}`)),
      make("ol", {}, frames.slice(0, cut)),
      frames.length > cut && fold(`${frames.length - cut} outer frames`, make("ol", {}, frames.slice(cut))));
  });
  return columns.length > 0 && make("div", { class: "columns" }, columns);
}

function stacks(diagnosis, cause, title) {
  const culprits = diagnosis.processes.filter((process) => isCulprit(process.name, cause)).slice(0, SHOWN_CULPRITS);
  const shown = present([
    stackColumns(diagnosis, cause),
    culprits.map(({ name, threads, tasks }) => [otherStacks(name, threads, "thread"), otherStacks(name, tasks, "asyncio task")]),
  ]);
  return shown.length ? [make("h2", {}, `${title}, innermost frame first`), shown] : [];
}

// A process's threads or asyncio tasks. Each entry stands for all those that have its stack.
function otherStacks(owner, entries, noun) {
  if (!entries?.length) return null;
  const columns = entries.map(({ name, count, stack }) => make("div", {},
    make("h3", {}, name, count > 1 && make("span", { class: "dim" }, ` and ${count - 1} more`)), make("ol", {}, stack.map((call) => frame(call)))));
  return fold(`${counted(entries.reduce((sum, { count }) => sum + count, 0), noun)} of ${owner}`, make("div", { class: "columns" }, columns));
}

function schedulerOutputs(diagnosis, cause) {
  const byContent = new Map();
  for (const process of diagnosis.processes.filter((candidate) => candidate.scheduler_output)) {
    const key = JSON.stringify(process.scheduler_output);
    byContent.set(key, [...(byContent.get(key) ?? []), process]);
  }
  const columns = culpritsFirst(byContent.values(), cause, namesOf).map((group) => {
    const output = group[0].scheduler_output, fresh = new Map((output.scheduled_new_reqs ?? []).map((request) => [request.req_id, request]));
    const rows = Object.entries(output.num_scheduled_tokens ?? {}).map(([id, tokens]) => [
      id, tokens, fresh.get(id)?.num_computed_tokens ?? output.num_computed_tokens?.[id] ?? "-", output.num_spec_decode_tokens?.[id] ?? "-",
      fresh.has(id) ? `new, prompt of ${fresh.get(id).prompt_token_ids_len ?? "?"}` : "running",
    ]);
    const headings = ["request", "tokens", "computed", "drafts", "state"], finished = output.finished_req_ids?.length;
    const totals = [output.step && `step ${output.step}`, counted(output.total_num_scheduled_tokens ?? 0, "token"), counted(output.num_requests ?? rows.length, "request"), finished && `${finished} just finished`];
    return make("div", {}, make("h3", {}, names(namesOf(group), cause), make("span", { class: "dim" }, ` ${totals.filter(Boolean).join(", ")}`)),
      rows.length > 0 && table(headings, rows.slice(0, SHOWN_REQUESTS)),
      rows.length > SHOWN_REQUESTS && fold(`${rows.length - SHOWN_REQUESTS} more requests`, table(headings, rows.slice(SHOWN_REQUESTS))));
  });
  return columns.length ? [make("h2", {}, "Scheduler output"), make("div", { class: "columns" }, columns)] : [];
}

function gpus(diagnosis, cause) {
  const trouble = (gpu) => [
    gpu.lost && "has fallen off the bus",
    gpu.throttled_by.length && `throttled by ${gpu.throttled_by.join(" and ")}`, gpu.uncorrected_ecc_errors && `${gpu.uncorrected_ecc_errors} ECC errors`,
    gpu.nvlink_errors && `${gpu.nvlink_errors} NVLink errors`, ...Object.keys(gpu.xids).map((xid) => `Xid ${xid}`),
  ].filter(Boolean).join(", ") || "none";
  const behind = ({ device_marks: marks }) => marks && Math.max(0, marks.issued - marks.finished);
  const likeness = (process) => [trouble(process.gpu), Math.round(4 * process.gpu.utilization), Math.round(4 * process.gpu.memory_activity), behind(process) > 0];
  const percent = (share) => `${Math.round(100 * share)} %`;
  const rows = alike(diagnosis.processes.filter((process) => process.gpu), cause, likeness).map((group) => {
    const figure = (name, format) => range(group.map((process) => process.gpu[name]), format);
    return [names(namesOf(group), cause), figure("utilization", percent), figure("memory_activity", percent), figure("power_watts", (watts) => `${Math.round(watts)} W`),
      range(group.map(behind)), trouble(group[0].gpu), group.length > 1 ? `${group.length} GPUs` : group[0].gpu.uuid];
  });
  const ras = diagnosis.deployments[0]?.nccl_ras;
  return [
    (rows.length > 0 || ras) && make("h2", {}, "GPUs"),
    rows.length > 0 && table(["process", "busy", "memory active", "power", "progress marks behind", "trouble", "GPU"], rows),
    ras && fold("NCCL RAS (its counts leave out CUDA graph replays)", make("pre", {}, ras)),
  ];
}
