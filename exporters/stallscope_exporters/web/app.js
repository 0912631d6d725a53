const REFRESH_MS = 1000, HIDDEN_REFRESH_MS = 5000, PATIENCE_MS = 5000, SLOW_PATIENCE_MS = 20000;
const SERVING = ["healthy", "starting"];
const query = new URLSearchParams(location.search);
const incident = query.get("incident");
let current = null, shownIncident = incident, takenStacks = null, remark = null, answeredAt = null;

class Refusal extends Error {}

async function get(path, parameters = {}, patience = PATIENCE_MS) {
  const token = sessionStorage.getItem("token") ?? "";
  const given = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  // A sidecar's token is printable ASCII, and a header could not carry much else.
  const headers = /^[ -~]+$/.test(token) ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${path}?${given}`, { headers, signal: AbortSignal.timeout(patience) });
  byId("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Refusal(token ? "That token was refused." : "");
  if (!response.ok) throw new Refusal(response.status === 404 ? "That incident is no longer kept." : `The sidecar answered ${response.status}.`);
  return response;
}

const json = async (...request) => (await get(...request)).json();
const pathOf = (id) => `incidents/${encodeURIComponent(id)}`;
const linkTo = (name, attributes, ...text) => make("a", { href: `?${new URLSearchParams({ deployment: name })}`, ...attributes }, name, text);

function notice(...children) {
  show("notice", present(children));
  byId("notice").hidden = !present(children).length;
}

// The badge and the tab's title are always about now, and about the worst deployment on this node.
function showStatus(status) {
  Object.assign(byId("status"), { textContent: status, className: `badge ${status}` });
  document.title = `${status} · stallscope`;
}

async function refresh() {
  const live = await json("diagnose");
  showStatus(live.status);
  answeredAt = Date.now();
  if (document.hidden && current !== null) return;
  const stored = incident && await json(pathOf(incident));
  current = (stored ? stored.deployments[0]?.name : query.get("deployment") ?? live.deployments[0]?.name) ?? "";
  const isOnly = live.deployments.length < 2 && current === (live.deployments[0]?.name ?? "");
  const diagnosis = stored || (isOnly ? live : await json("diagnose", { deployment: current }));
  const listed = (await json("incidents", { deployment: query.get("deployment") })).incidents;
  const [cause] = diagnosis.findings;
  shownIncident = incident ?? cause?.incident;
  const summary = listed.find((each) => each.id === shownIncident);
  if (takenStacks && moment(takenStacks) !== moment(diagnosis)) takenStacks = null;
  document.body.className = stored && summary?.closed ? "past" : "";
  byId("bundle").hidden = !summary;
  render({ ...diagnosis, events: stored?.events ?? summary?.events }, cause, live, listed);
  const others = live.deployments.filter((each) => !each.succeeded && !SERVING.includes(each.status) && (stored || each.name !== current));
  notice(
    stored && make("p", {}, summary?.closed ? make("b", {}, `This incident is over: it closed at ${clock(summary.closed)}. `) : "This incident is still open. ",
      `You see the stored incident ${incident}, as it was at ${clock(stored.taken)}. `, make("a", { href: "./" }, "See the present.")),
    others.map((each) => make("p", {}, linkTo(each.name, {}), " is now ", badge(each.status))),
    remark?.());
}

const moment = (diagnosis) => `${diagnosis.deployments[0]?.run} ${diagnosis.status} ${diagnosis.findings[0]?.incident}`;

function render(diagnosis, cause, live, listed) {
  show("deployments", live.deployments.map((each) =>
    linkTo(each.name, { "aria-current": !incident && each.name === current && "page" }, live.deployments.length > 1 && ` (${each.status})`)));
  show("finding", finding(diagnosis, cause, document.body.className === "past"));
  show("events", events(diagnosis, cause));
  show("timeline", timeline(diagnosis, cause));
  show("processes", processes(diagnosis, cause));
  show("taken-stacks", takenStacks && stacks(takenStacks, cause, `Stacks that you took ${duration(diagnosis.taken - takenStacks.taken)} ago`));
  show("stack-groups", stacks(diagnosis, cause, "The incident's stacks"));
  show("scheduler", schedulerOutputs(diagnosis, cause));
  show("gpus", gpus(diagnosis, cause));
  show("caveats", caveats(diagnosis));
  show("incidents", incidents(listed));
}

async function attemptRefresh() {
  try {
    await refresh();
  } catch (error) {
    const isDown = !(error instanceof Refusal);
    if (Date.now() - answeredAt > REFRESH_MS / 2 || isDown) showStatus("unknown");
    document.body.className = "stale";
    show("finding", isDown && make("h1", {}, "The state of vLLM is not known."));
    notice(isDown ? "The sidecar does not answer." : error.message, isDown && answeredAt && ` What is shown below is from ${clock(answeredAt / 1000)}.`);
  }
}

// A button's failure says nothing of vLLM's state.
function onClick(id, action) {
  byId(id).onclick = async () => {
    remark = null;
    try {
      await action();
    } catch (error) {
      remark = () => `${byId(id).textContent} failed. ${error instanceof Refusal ? error.message : "The sidecar did not answer."}`;
    }
    await attemptRefresh();
  };
}

// A page served over plain HTTP has no clipboard API.
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const area = document.body.appendChild(make("textarea", {}, text));
    area.select();
    const done = document.execCommand("copy");
    area.remove();
    return done;
  }
}

onClick("copy", async () => {
  const report = await (await get(incident ? pathOf(incident) : "diagnose", { deployment: current, format: "markdown" })).text();
  if (await copy(report)) {
    byId("copy").textContent = "Copied";
    setTimeout(() => { byId("copy").textContent = "Copy bug report"; }, 2000);
  } else {
    remark = () => ["The browser refused to copy. Here is the report:", make("textarea", { readonly: "readonly" }, report)];
  }
});
// A link cannot carry the token, so the file is fetched first.
onClick("bundle", async () => {
  const href = URL.createObjectURL(await (await get(`${pathOf(shownIncident)}/bundle`, {}, SLOW_PATIENCE_MS)).blob());
  make("a", { href, download: `stallscope-${shownIncident}.tar.gz` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
});
onClick("stacks", async () => {
  takenStacks = await json("diagnose", { deployment: current, stacks: true }, SLOW_PATIENCE_MS);
});
byId("stacks").hidden = Boolean(incident);
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  attemptRefresh();
};
document.addEventListener("visibilitychange", attemptRefresh);

(async function loop() {
  await attemptRefresh();
  setTimeout(loop, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
})();
