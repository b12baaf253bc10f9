// The page and its filters live in the address's hash, so that any view can be linked: #/traces?outcome=missed

export function currentPlace() {
  const [, page, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const query = Object.fromEntries([...new URLSearchParams(search)].filter(([, value]) => value));
  return { page: page || "overview", query };
}

export const searchOf = (query) => String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));

export function link(page, query = {}) {
  const search = searchOf(query);
  return `#/${page}${search && "?"}${search}`;
}

/** Changes `query` and the address, without building the page again. */
export function amend(query, changes) {
  for (const [name, value] of Object.entries(changes)) query[name] = value || undefined;
  history.replaceState(null, "", link(currentPlace().page, query));
}
