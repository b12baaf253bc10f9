// Line icons, each one path on a grid of 16.

import { svg } from "../dom.js";

const PATHS = {
  overview: "M3 13.5V8M8 13.5v-11M13 13.5V6",
  traces: "M2 3.5h6M5 8h7M9 12.5h5",
  playground: "M4.5 2.5v11l8.5-5.5z",
  models: "M8 1.5l5.5 3v7l-5.5 3-5.5-3v-7zM2.5 4.5l5.5 3 5.5-3M8 7.5v7",
  nodes: "M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75h.1M4.5 11.25h.1",
  keys: "M8 11a3 3 0 1 1-6 0 3 3 0 0 1 6 0zM7.2 8.8l6.3-6.3M11.5 4.5l2 2",
  usage: "M14 8A6 6 0 1 1 2 8a6 6 0 0 1 12 0zM8 2v6l4.2 4.2",
  bridge: "M2 5h12l-2.5-2.5M14 11H2l2.5 2.5",
  capacity: "M2.5 12.5a6.3 6.3 0 1 1 11 0M8 9.5l3-3.5",
  tenants: "M3 14V2.5h7V14M10 6.5h3V14M1.5 14h13M5.5 5.5h2M5.5 8.5h2",
  prices: "M2 2h5.5l6.5 6.5-5.5 5.5L2 7.5zM5 5h.1",
  audit: "M3.5 1.5h9v13h-9zM6 5h4M6 8h4M6 11h2",
  status: "M1.5 8h3l2-5 3 10 2-5h3",
  theme: "M13.5 9.5A5.8 5.8 0 1 1 6.5 2.5a4.95 4.95 0 0 0 7 7z",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
