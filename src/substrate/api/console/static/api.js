// Calls the server with the key, which is kept only for as long as this tab is open.

const STORED = "substrate-key";
const PATIENCE_MS = 5000;
const RECORDS = new Set(["/v1/traces", "/v1/report", "/v1/capacity", "/v1/usage"]);

/**
 * It sends `rejected` when the key stops working, `lost` when the server goes, and `found` when it is back. With each
 * answer from traces or usage it sends `missing`, with the nodes whose records that may lack.
 */
export const server = new EventTarget();

let isLost = false;
let clockOffsetS = 0;

export class ApiError extends Error {
  constructor(message, details = {}) {
    super(message);
    Object.assign(this, details);
  }
}

const unreachable = () => new ApiError("the server cannot be reached", { code: "unreachable" });

export const storedKey = () => sessionStorage.getItem(STORED);
export const storeKey = (key) => sessionStorage.setItem(STORED, key);
export const forgetKey = () => sessionStorage.removeItem(STORED);

/** Traces carry the server's time, and a browser's clock may be far from it. */
export const serverNow = () => Date.now() / 1000 + clockOffsetS;

/** A template tag that puts each name into one segment of a path. */
export function path(parts, ...names) {
  const dots = names.find((name) => name === "." || name === "..");
  if (dots) throw new ApiError(`a browser cannot put the name "${dots}" in an address; use the substrate command`);
  return String.raw({ raw: parts }, ...names.map(encodeURIComponent));
}

/** Asks who the key is. A server that takes the connection and says nothing counts as gone too. */
export async function whoAmI() {
  const patience = new AbortController();
  const timer = setTimeout(() => {
    noteLost(true);
    patience.abort(unreachable());
  }, PATIENCE_MS);
  try {
    return await (await request("GET", "/v1/key", { signal: patience.signal })).json();
  } finally {
    clearTimeout(timer);
  }
}

export async function get(route, query) {
  const reply = await (await request("GET", route, { query })).json();
  if (RECORDS.has(route)) server.dispatchEvent(new CustomEvent("missing", { detail: reply.missing ?? [] }));
  return reply;
}

export const list = async (route, query) => (await get(route, query)).data;
export const namesAt = async (route) => (await list(route)).map(({ name }) => name);
export const change = async (method, route, json) => (await request(method, route, { json })).json();

export async function request(method, route, { query = {}, json, body, headers, signal, key = storedKey() } = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null)));
  const response = await fetch(search ? `${route}?${search}` : route, {
    method,
    signal,
    cache: "no-store",
    body: json === undefined ? body : JSON.stringify(json),
    headers: { Authorization: `Bearer ${key}`, ...(json && { "Content-Type": "application/json" }), ...headers },
  }).catch((error) => {
    if (signal?.aborted) throw error;
  });
  // A proxy answers for a server that is gone, but without the server's header.
  noteLost(!response || (response.status >= 502 && !response.headers.has("Substrate-Node")));
  if (isLost) throw unreachable();
  const offsetS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockOffsetS = Math.abs(offsetS) > 2 ? offsetS : 0; // the header has only whole seconds
  if (response.ok) return response;
  const error = await errorOf(response);
  const isRejected = response.status === 401 || (response.status === 403 && route === "/v1/key");
  if (isRejected && key === storedKey()) server.dispatchEvent(new CustomEvent("rejected", { detail: error }));
  throw error;
}

async function errorOf(response) {
  const { error = `the server answered ${response.status}` } = await response.json().catch(() => ({}));
  const details = typeof error === "string" ? { message: error, code: response.headers.get("Substrate-Code") } : error;
  return new ApiError(details.message, { ...details, status: response.status, headers: response.headers });
}

function noteLost(lost) {
  if (lost === isLost) return;
  isLost = lost;
  server.dispatchEvent(new Event(lost ? "lost" : "found"));
}
