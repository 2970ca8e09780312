// What the chat and the monitor share: making elements, and calling the server with its key.

export const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so nothing is ever parsed as HTML.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  byId("key-form").hidden = response.status !== 401;
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error?.message ?? `the server says ${response.status}`);
  }
  return response;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header is bytes, and the server reads them as UTF-8.
  const bytes = new TextEncoder().encode(byId("key").value.trim());
  sessionStorage.setItem("key", String.fromCharCode(...bytes));
});
