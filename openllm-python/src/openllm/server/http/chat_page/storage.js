// Values that outlast a reload. A browser may refuse storage or run out of it, and the page then works without.

const FORMAT = "v1";

/** `area` is "localStorage", which lasts, or "sessionStorage", which ends with the tab. */
export function stored(area, name) {
  // Servers under different prefixes of one host share its storage.
  const key = `openllm:${FORMAT}:${location.pathname}:${name}`;
  return {
    read: () => attempt(() => JSON.parse(window[area].getItem(key))),
    write: (value) => attempt(() => window[area].setItem(key, JSON.stringify(value))),
  };
}

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
