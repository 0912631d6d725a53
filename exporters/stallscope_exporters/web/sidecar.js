// Requests to the sidecar.
const PATIENCE_MS = 20000;

// The sidecar answered, and not with what was asked for.
class Refusal extends Error {
  constructor(status, detail) {
    super(present([status === 401 ? "That token was refused." : `The sidecar answered ${status}.`, typeof detail === "string" && detail]).join(" "));
    this.status = status;
  }
}

const reasonOf = (error) => error instanceof Refusal ? error.message : "The sidecar does not answer.";

// Tabs share the token. A proxy may put several sidecars under one origin, each at a path of its own.
const TOKEN_KEY = `stallscope token ${location.pathname}`;
const token = () => localStorage.getItem(TOKEN_KEY) ?? "";

// A link may carry the token as `#token=…`, which a browser sends to no server.
function takeTokenFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!given) return;
  localStorage.setItem(TOKEN_KEY, given);
  history.replaceState(null, "", location.pathname + location.search);
}

async function get(path, parameters = {}) {
  const given = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  // A sidecar's token is printable ASCII, and a header could not carry much else.
  const headers = /^[ -~]+$/.test(token()) ? { Authorization: `Bearer ${token()}` } : {};
  const response = await fetch(`${path}?${given}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Refusal(response.status, (await response.json().catch(() => null))?.detail);
  return response;
}

// The page's content comes in named parts, each as [digest, value]. The sidecar sends only those that have changed.
let parts = {};

async function fetchContent(parameters) {
  const known = parts, have = Object.values(known).map(([digest]) => digest).join(".");
  parts = { ...known, ...await (await get("page/changes", { ...parameters, have })).json() };
  const content = { diagnosis: { processes: [] } };
  for (const [name, [, value]] of Object.entries(parts)) {
    const [owner, field] = name.split(".");
    if (owner === "processes") value.forEach((own, index) => { (content.diagnosis.processes[index] ??= {})[field] = own; });
    else if (owner === "diagnosis") content.diagnosis[field] = value;
    else content[name] = value;
  }
  return content;
}
