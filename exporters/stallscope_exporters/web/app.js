// The page's state, its refreshing, and its buttons. All that is on the screen is drawn from this state by `render`.
const REFRESH_MS = 1000, HIDDEN_REFRESH_MS = 5000, FRESH_MS = 5000;
const SERVING = ["healthy", "starting"];
const query = new URLSearchParams(location.search);
const askedIncident = query.get("incident");

let content = null; // the sidecar's latest answer
let askedAt = 0; // when that answer was asked for, which is the earliest that it can date from
let failure = null; // why the latest request got no answer
let takenStacks = null;

const refreshInterval = () => document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS;
const isFresh = () => content !== null && !failure && Date.now() - askedAt < FRESH_MS + refreshInterval();
const shownName = () => content.diagnosis.deployments[0]?.name ?? query.get("deployment");
const linkTo = (name, attributes, ...text) => make("a", { href: `?${new URLSearchParams({ deployment: name })}`, ...attributes }, name, text);
const incidentPath = () => `incidents/${encodeURIComponent(content.incident.id)}`;
const moment = (diagnosis) => `${diagnosis.deployments[0]?.run} ${diagnosis.status} ${diagnosis.findings[0]?.incident}`;

// The badge and the tab's title are about what the page shows, and say `unknown` without a fresh answer.
function shownStatus() {
  if (!content && !failure) return "loading";
  if (!isFresh() || (askedIncident && !content.incident)) return "unknown";
  return askedIncident && content.incident.closed ? "closed" : content.diagnosis.status;
}

function render() {
  const status = shownStatus(), wantsToken = failure?.status === 401;
  Object.assign(byId("status"), { textContent: status, className: `badge ${status}` });
  document.title = present([status, content && shownName(), "stallscope"]).join(" · ");
  document.body.className = content && !isFresh() ? "stale" : status === "closed" ? "past" : "";
  showBox("notice", isFresh() ? [incidentNotice(), neighbourNotices()] : silenceNotice(wantsToken));
  if (byId("login").hidden === wantsToken) {
    byId("login").hidden = !wantsToken;
    byId("token").focus();
  }
  byId("forget").hidden = !token() || wantsToken;
  if (content) renderContent(isFresh() && content.is_live);
}

function renderContent(isCurrent) {
  const { diagnosis, incident } = content, [cause] = diagnosis.findings;
  if (takenStacks && moment(takenStacks) !== moment(diagnosis)) takenStacks = null;
  byId("stacks").hidden = !content.is_live || !diagnosis.deployments.length;
  byId("copy").hidden = !diagnosis.deployments.length;
  byId("bundle").hidden = !incident;
  show("deployments", content.deployments.map(({ name, status }) =>
    linkTo(name, { "aria-current": content.is_live && name === shownName() && "page" }, content.deployments.length > 1 && isFresh() && ` (${status})`)));
  show("finding", askedIncident && !incident ? missingIncident() : finding(diagnosis, cause, isCurrent));
  show("taken-stacks", takenStacks && stacks(takenStacks, cause, `Stacks that you took at ${clock(takenStacks.taken)}`));
  show("events", events(incident?.events ?? [], diagnosis, cause));
  show("timeline", timeline(diagnosis, cause, isCurrent));
  show("processes", processes(diagnosis, cause));
  show("stack-groups", stacks(diagnosis, cause, "The incident's stacks"));
  show("scheduler", schedulerOutputs(diagnosis, cause));
  show("gpus", gpus(diagnosis, cause));
  show("caveats", caveats(diagnosis));
  show("incidents", incidents(content.incidents, content.paging));
}

function silenceNotice(wantsToken) {
  if ((wantsToken && !token()) || (!content && !failure)) return [];
  return [reasonOf(failure), content && ` The state of vLLM is not known. What is shown below is from ${clock(content.now)}.`];
}

function incidentNotice() {
  const { incident } = content;
  if (!askedIncident || !incident) return [];
  const state = incident.closed ? make("b", {}, `This incident is over: it closed at ${clock(incident.closed)}.`) :
    `This incident has been open for ${duration(content.now - incident.opened)}.`;
  return make("p", {}, state, content.is_live ? " This is its current state." :
    [` This is how it was stored at ${clock(content.diagnosis.taken)}. `, make("a", { href: "./" }, "See the current state.")]);
}

function neighbourNotices() {
  const isShown = ({ name }) => content.is_live && name === shownName();
  const troubled = content.deployments.filter((other) => !other.succeeded && !SERVING.includes(other.status) && !isShown(other));
  return troubled.map(({ name, status }) => make("p", {}, linkTo(name, {}), " is now ", badge(status)));
}

const missingIncident = () => [
  make("h1", {}, `This sidecar has no incident ${askedIncident}.`),
  make("p", {}, "It may belong to another node, or it may have been lost with an earlier pod or deleted to make room for newer incidents. ",
    "If STALLSCOPE_BUNDLE_URL is set, its bundle is there. The incidents that this sidecar has are listed below."),
  make("p", {}, make("a", { href: "./" }, "See the current state.")),
];

// Only one refresh is under way at a time, so that an old answer cannot overtake a newer one.
let refreshed = Promise.resolve();
const refresh = () => refreshed = refreshed.then(async () => {
  const began = Date.now(), isFirst = content === null;
  try {
    content = await fetchContent({ deployment: query.get("deployment"), incident: askedIncident, offset: query.get("offset") });
    [askedAt, failure] = [began, null];
  } catch (error) {
    failure = error;
  }
  render();
  if (isFirst && content) restorePlace();
}).catch(reportError);

// A browser restores the scroll position before the content has come, so the page does that itself.
const PLACE_KEY = `stallscope place ${location.pathname}`;
const folds = () => [...document.querySelectorAll("details")];

function savePlace() {
  if (content) sessionStorage.setItem(PLACE_KEY + location.search, JSON.stringify({ top: scrollY, open: folds().map((details) => details.open) }));
}

function restorePlace() {
  const place = JSON.parse(sessionStorage.getItem(PLACE_KEY + location.search));
  if (!place || performance.getEntriesByType("navigation")[0]?.type === "navigate") return;
  folds().forEach((details, index) => { details.open = place.open[index]; });
  scrollTo(0, place.top);
}

// A button says that it is at work, and then how it went. `action` returns the words for its success.
function onClick(id, labelAtWork, action) {
  const button = byId(id), label = button.textContent;
  button.onclick = async () => {
    Object.assign(button, { textContent: labelAtWork, disabled: true });
    showBox("outcome");
    try {
      showBox("outcome", await action());
    } catch (error) {
      showBox("outcome", make("b", {}, `"${label}" failed. `), reasonOf(error));
    }
    Object.assign(button, { textContent: label, disabled: false });
    render();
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

onClick("copy", "Copying…", async () => {
  const request = content.incident ? get(incidentPath(), { format: "markdown" }) : get("diagnose", { deployment: shownName(), format: "markdown" });
  const report = await (await request).text();
  return await copy(report) ? "The bug report is on your clipboard." :
    ["The browser refused to copy. Here is the bug report:", make("textarea", { readonly: "readonly" }, report)];
});
// A link cannot carry the token, so the file is fetched first.
onClick("bundle", "Downloading…", async () => {
  const download = `stallscope-${content.incident.id}.tar.gz`;
  const href = URL.createObjectURL(await (await get(`${incidentPath()}/bundle`)).blob());
  make("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  return `The bundle was downloaded as ${download}.`;
});
onClick("stacks", "Taking stacks…", async () => {
  takenStacks = await (await get("diagnose", { deployment: shownName(), stacks: true })).json();
  const taken = takenStacks.processes.filter((process) => process.stack).length;
  await refresh();
  const problems = taken < takenStacks.processes.length && takenStacks.blind_spots.map((text) => make("p", { class: "dim" }, text));
  return [`Got the stacks of ${taken} of ${takenStacks.processes.length} processes at ${clock(takenStacks.taken)}.`, taken > 0 && " They are below.", problems];
});
byId("incidents").onclick = ({ target }) => {
  if (!target.dataset.offset) return;
  query.set("offset", target.dataset.offset);
  history.replaceState(null, "", `?${query}`);
  refresh();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.setItem(TOKEN_KEY, byId("token").value.trim());
  byId("token").value = "";
  refresh();
};
byId("forget").onclick = () => {
  localStorage.removeItem(TOKEN_KEY);
  location.reload();
};

takeTokenFromLink();
addEventListener("hashchange", takeTokenFromLink);
history.scrollRestoration = "manual";
addEventListener("pagehide", savePlace);
document.addEventListener("visibilitychange", () => {
  render();
  refresh();
});
// A browser may freeze a hidden tab, whose title would then stay as it is.
document.addEventListener("freeze", () => {
  askedAt = 0;
  render();
});
// An answer grows stale even while the next request is still waiting.
setInterval(() => isFresh() || render(), REFRESH_MS);

(async function loop() {
  await refresh();
  setTimeout(loop, refreshInterval());
})();
