// One request that changes something. It throws the server's own sentence.

export async function send(method, url, body, signal) {
  const headers = { "Edgefleet-CSRF": document.querySelector("meta[name=csrf]").content };
  if (!(body instanceof Blob)) [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
  const response = await fetch(url, { method, headers, body, signal }).catch(() => {
    throw new Error("The server did not answer. Look at the page before you try again.");
  });
  if (response.status === 401) throw new Error("You have been logged out. Reload the page to log in.");
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
  return reply;
}
