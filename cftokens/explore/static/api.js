// Talking to the server. Every failure is an Error whose message is fit to show.

const UNREACHABLE = "The explorer does not answer. Start it again with `cftokens explore`, then open the address that it prints.";

function unreachable() {
  throw new Error(UNREACHABLE);
}

// Every request carries the token of the page's own address.
export function address(path) {
  const url = new URL(`/api/${path}`, location);
  url.searchParams.set("token", new URLSearchParams(location.search).get("token") ?? "");
  return url;
}

// The page's address with another branch selected.
export function pageFor(branch) {
  return `/?${address("").searchParams}#${branch}`;
}

async function request(path, options) {
  const response = await fetch(address(path), options).catch(unreachable);
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({}));
  throw new Error(message ?? `The explorer failed with status ${response.status}. Its terminal has the details.`);
}

export async function get(path) {
  return (await request(path)).json();
}

export async function open(name) {
  return (await (await request(`traces?${new URLSearchParams({ name })}`, { method: "POST" })).json()).branch;
}

export function remove(branch) {
  return request(`branches/${branch}`, { method: "DELETE" });
}

export function cancel(job) {
  return request(`jobs/${job}`, { method: "DELETE" });
}

// Yields the events of one job. Its caller stops at the last, so a stream that ends was cut.
export async function* job(path, order) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(order) };
  const reader = (await request(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}
