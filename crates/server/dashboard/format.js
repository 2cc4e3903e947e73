// Numbers and times as people read them.

export const GIB = 2 ** 30;

/** @param {number} value @param {number} [digits] The most after the point. */
export const number = (value, digits = 1) => value.toLocaleString("en-US", { maximumFractionDigits: digits });

/** @param {number} amount @param {string} noun */
export const count = (amount, noun) => `${number(amount, 2)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {number} value */
export const percent = (value) => `${Math.round(value)}%`;

/** @param {number} usd */
export const money = (usd) => usd.toLocaleString("en-US", { style: "currency", currency: "USD" });

/** @param {number} size */
export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${number(size / 1024 ** power)} ${units[power]}`;
}

/** The two largest units, as in `3h 20m`. @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(Math.round(milliseconds / 1000), 0);
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}

/** Until now, if it has no end. @param {string | null} start @param {string | null} end */
export const span = (start, end) => (start ? duration((end ? Date.parse(end) : Date.now()) - Date.parse(start)) : "");

/** @param {string} time */
export function relative(time) {
  const passed = Date.now() - Date.parse(time);
  if (Math.abs(passed) < 60_000) return "just now";
  const [largest] = duration(Math.abs(passed)).split(" ");
  return passed > 0 ? `${largest} ago` : `in ${largest}`;
}

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @param {string | number} time */
export const moment = (time) => MOMENT.format(new Date(time));

/** With its day, unless that is today. @param {string | number} time */
export const clock = (time) =>
  new Date(time).toDateString() === new Date().toDateString() ? CLOCK.format(new Date(time)) : moment(time);

/** @param {string} text */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** `no_capacity` becomes `No capacity`. @param {string} keyword */
export const words = (keyword) => capitalize(keyword.replaceAll("_", " "));

/** @template T @param {T[]} items @param {(item: T) => number} measure */
export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
