// The address holds the whole view, as #ID/ROW?filter=...&sort=..., so that it can be bookmarked.

export function readAddress() {
  const [, id, row, query] = /^#?([^/?]*)\/?([^?]*)\??(.*)$/s.exec(location.hash);
  const options = Object.fromEntries(new URLSearchParams(query));
  return { ...options, id, row: Math.max(0, parseInt(row) || 0) };
}

/** Options that are empty or false are left out. */
export function writeAddress({ id, row, ...options }) {
  const query = new URLSearchParams(Object.entries(options).filter(([, value]) => value));
  history.replaceState(
    null,
    "",
    `#${id ?? ""}${row ? `/${row}` : ""}${query.size ? `?${query}` : ""}`,
  );
}
