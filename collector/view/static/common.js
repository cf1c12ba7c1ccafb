// Small tools. Text from a dataset only ever enters the page as text nodes.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function definitions(list, pairs) {
  const items = pairs.map(([term, value]) =>
    element("div", "", element("dt", "", term), element("dd", "", value)),
  );
  list.replaceChildren(...items);
}

/** Make a button a switch. */
export function toggle(button, changed) {
  button.onclick = () => {
    press(button, !pressed(button));
    changed();
  };
}

export const pressed = (button) => button.getAttribute("aria-pressed") === "true";
export const press = (button, on) => button.setAttribute("aria-pressed", Boolean(on));
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

// The token leaves the address, so that no bookmark or screenshot holds it. It is stored once it has
// worked, since an address from an earlier start must not lock out the other tabs.
let offered = new URLSearchParams(location.search).get("token");
if (offered) history.replaceState(null, "", location.pathname + location.hash);

async function answer(url, options) {
  const tried = offered;
  const token = encodeURIComponent(tried ?? localStorage.getItem("token"));
  const headers = { ...options.headers, Authorization: `Bearer ${token}` };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The viewer does not answer. Is `collector view` still running?");
  });
  if (tried !== null) {
    offered = null;
    if (response.status === 401) return answer(url, options);
    localStorage.setItem("token", tried);
  }
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

export const request = (route, query, signal) =>
  answer(`api/${route}?${new URLSearchParams(query)}`, { signal });

export const json = async (...args) => (await request(...args)).json();

export async function post(route, value) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(value), keepalive: true };
  return (await answer(`api/${route}`, options)).json();
}

// Strict JSON spells these as text, and whole numbers past 2**53 too.
const SPELLED = { nan: NaN, inf: Infinity, "-inf": -Infinity };
export const toNumber = (value) => (typeof value === "string" ? (SPELLED[value] ?? +value) : value);

const GROUPED = new Intl.NumberFormat("en");
export const count = (number) => GROUPED.format(number);

export function short(number, digits = 4) {
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "NaN" : number > 0 ? "∞" : "-∞";
  const size = Math.abs(number);
  if (size >= 1e7 || (size && size < 1e-3)) {
    return number.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** (digits - 1)
    ? count(Math.round(number))
    : String(+number.toPrecision(digits));
}

const two = (number) => String(number).padStart(2, "0");

/** Local time, as "2030-01-31 23:59:59". */
export function moment(milliseconds) {
  const at = new Date(milliseconds);
  const day = `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())}`;
  return `${day} ${two(at.getHours())}:${two(at.getMinutes())}:${two(at.getSeconds())}`;
}

/** An import numbers undated episodes in seconds from 1970. No recording is older than 2000. */
export const isDated = (milliseconds) => milliseconds >= Date.UTC(2000);

export const typeOf = ({ dtype, shape, layer }) =>
  (shape.length ? `${dtype}[${shape.join("×")}]` : dtype) + (layer ? ` · layer ${layer}` : "");

/** The length of the whole words with which all of these different texts begin. */
export function sharedStart(texts) {
  let start = texts[0] ?? "";
  for (const text of texts) while (!text.startsWith(start)) start = start.slice(0, -1);
  if (texts.every((text) => text === start)) return 0;
  return /^(.*[\s./_-])?/s.exec(start)[0].length;
}

/** In a narrow window the episode lies below the table, and may be out of sight. */
export function revealEpisode() {
  $("#episode").scrollIntoView({ block: "nearest" });
}
