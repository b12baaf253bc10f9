// Numbers, times and messages as they are shown. What is unknown is a dash.

const NONE = "–";
const known = (write) => (value) => (value === null || value === undefined ? NONE : write(value));
const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const text = known(String);
export const count = known((value) => value.toLocaleString("en"));
export const compact = known((value) => value.toLocaleString("en", { notation: "compact" }));
export const decimal = known((value) => digits(value, 4).replace("-", "−"));
export const ms = known((value) => (value < 999.5 ? `${digits(value, 3)} ms` : `${digits(value / 1000, 3)} s`));
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

/** 100% means all, and 0% none. */
export const percent = known((part) =>
  (part > 0 && part < 0.001 ? "<0.1%" : `${count(Math.floor(part * 1000 + 1e-6) / 10)}%`));

export const bytes = known((value) => {
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), 4);
  return `${digits(value / 1024 ** power, power ? 3 : 4)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

/** In its largest unit, and the next. */
export const duration = known((exact) => {
  const seconds = Math.round(Math.max(exact, 0));
  const units = [[86400, "day"], [3600, "hour"], [60, "minute"], [1, "second"]];
  const [[size, unit], next] = units.filter(([each]) => each <= (seconds || 1));
  const rest = next && Math.floor((seconds % size) / next[0]);
  return plural(Math.floor(seconds / size), unit) + (rest ? ` ${plural(rest, next[1])}` : "");
});

export const YEAR_3000 = 32_503_680_000;
const dated = (options) => known((seconds) =>
  (seconds < YEAR_3000 ? new Date(seconds * 1000).toLocaleString(undefined, options) : "after the year 2999"));
const DAY = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

export const clock = dated(CLOCK);
export const day = dated(DAY);
export const date = dated({ ...DAY, year: "numeric", ...CLOCK });
export const moment = dated({ ...DAY, ...CLOCK, second: "2-digit" });

const PAGE_OF_COMMAND = { models: "Models", nodes: "Nodes", keys: "Keys", tenants: "Tenants", routes: "Bridge" };

/**
 * The server's messages are phrases, which send their reader to commands where the console has pages. One that starts
 * with a field's name keeps its spelling.
 */
export const sentence = (message) => message
  .replace(/`substrate (\w+)[^`]*`/g, (command, noun) =>
    (Object.hasOwn(PAGE_OF_COMMAND, noun) ? `the ${PAGE_OF_COMMAND[noun]} page` : command))
  .replace("; leave `tenant` out", "")
  .replace("; see mqtt_version", "; choose another MQTT version")
  .replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase())
  .replace(/(?<![.!?])$/, ".");
