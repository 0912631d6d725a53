const REFRESH_MS = 1000;
const query = new URLSearchParams(location.search);
const incident = query.get("incident");
let current = null, takenStacks = null, uncopied = null;

async function get(path, parameters = {}) {
  const token = sessionStorage.getItem("token");
  const given = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${path}?${given}`, { headers, signal: AbortSignal.timeout(15000) });
  byId("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(token ? "That token was refused." : "");
  if (!response.ok) throw new Error(response.status === 404 ? "That incident is no longer kept." : `The sidecar answered ${response.status}.`);
  return response;
}

const ask = (parameters) => get(incident ? `incidents/${encodeURIComponent(incident)}` : "diagnose", parameters);

function notice(...children) {
  show("notice", children);
  byId("notice").hidden = !present(children).length;
}

function showStatus(status) {
  Object.assign(byId("status"), { textContent: status, className: `badge ${status}` });
  document.title = `${status} · stallscope`;
}

async function refresh() {
  const all = await (await ask()).json();
  current = query.get("deployment") ?? all.deployments[0]?.name;
  const isOnly = all.deployments.length < 2 && current === all.deployments[0]?.name;
  const diagnosis = isOnly ? all : await (await ask({ deployment: current })).json();
  const [cause] = diagnosis.findings;
  const moment = (each) => `${each.deployments[0]?.run} ${each.status}`;
  if (takenStacks && moment(takenStacks) !== moment(diagnosis)) takenStacks = null;
  const withEvidence = takenStacks ?? diagnosis;
  showStatus(diagnosis.status);
  show("deployments", all.deployments.map((each) =>
    make("a", { href: `?${new URLSearchParams({ deployment: each.name })}`, "aria-current": each.name === current && "page" },
      each.name, all.deployments.length > 1 && ` (${each.status})`)));
  show("finding", finding(diagnosis, cause));
  show("timeline", timeline(diagnosis, cause));
  show("processes", processes(diagnosis, cause));
  show("stack-groups", stacks(withEvidence, cause));
  show("scheduler", schedulerOutputs(withEvidence, cause));
  show("caveats", caveats(diagnosis));
  show("incidents", incidents((await (await get("incidents", { deployment: query.get("deployment") })).json()).incidents));
  notice(
    incident && [`This is the stored incident ${incident}. `, make("a", { href: "./" }, "See the present.")],
    uncopied && ["The browser refused to copy. Here is the report:", make("textarea", { readonly: "readonly" }, uncopied)]);
}

async function attempt(action) {
  try {
    await action();
  } catch (error) {
    showStatus("unknown");
    notice(error.name === "Error" ? error.message : "The sidecar does not answer. What is shown may be out of date.");
  }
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

byId("copy").onclick = () => attempt(async () => {
  const report = await (await ask({ deployment: current, format: "markdown" })).text();
  if (await copy(report)) {
    byId("copy").textContent = "Copied";
    setTimeout(() => { byId("copy").textContent = "Copy bug report"; }, 2000);
  } else {
    uncopied = report;
  }
});
byId("stacks").hidden = Boolean(incident);
byId("stacks").onclick = () => attempt(async () => {
  takenStacks = await (await ask({ deployment: current, stacks: true })).json();
  await refresh();
});
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  attempt(refresh);
};

(async function loop() {
  if (!document.hidden || current === null) await attempt(refresh);
  setTimeout(loop, REFRESH_MS);
})();
