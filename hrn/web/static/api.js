// Talking to hrn. Links are relative, so each carries the token in the page's own address.

export class Offline extends Error {}

/** GET, or POST a file or JSON. Throws the server's message, or `Offline`. */
export async function call(path, body) {
  const json = { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const options = body ? { method: "POST", ...(body instanceof Blob ? { body } : json) } : {};
  const reply = await fetch(`api/${path}`, options).catch(() => null);
  if (!reply || reply.status === 403) throw new Offline("hrn is not answering.");
  if (reply.ok) return reply.json();
  const { detail } = await reply.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `hrn failed (${reply.status}). See its terminal.`);
}

let last = Promise.resolve();

/** Run `job` after all earlier ones, so that changes arrive in the order they were made. */
export function inTurn(job) {
  const result = last.then(job);
  last = result.catch(() => {});
  return result;
}
