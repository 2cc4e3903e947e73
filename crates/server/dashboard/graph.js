// A workflow's stages or a job's steps, from left to right.

/** @import * as Api from "./types.js" */
import { h } from "./dom.js";
import { span, words } from "./format.js";
import { toneOf } from "./parts.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [184, 58, 52, 16];

/** @typedef {{ stage: Api.Stage, column: number, x: number, y: number, ancestors: Set<string> }} Box */

/** @param {Api.Stage[]} stages Each after those that it needs. */
export function graph(stages) {
  /** @type {Map<string, Box>} */
  const boxes = new Map();
  /** @type {Box[][]} */
  const columns = [];
  const needsOf = (/** @type {Api.Stage} */ stage) => stage.needs.flatMap((name) => boxes.get(name) ?? []);
  for (const stage of stages) {
    const needs = needsOf(stage);
    const column = Math.max(-1, ...needs.map((need) => need.column)) + 1;
    const ancestors = new Set(needs.flatMap((need) => [need.stage.name, ...need.ancestors]));
    const box = {
      stage,
      column,
      x: column * (WIDTH + GAP_X),
      y: (columns[column] ??= []).length * (HEIGHT + GAP_Y),
      ancestors,
    };
    columns[column].push(box);
    boxes.set(stage.name, box);
  }
  const edges = [...boxes.values()].flatMap((box) => {
    const needs = needsOf(box.stage);
    // A need that another need has too would only be a line behind that one.
    const direct = needs.filter((need) => !needs.some((other) => other.ancestors.has(need.stage.name)));
    return direct.map((need) => edge(need, box));
  });
  const width = columns.length * (WIDTH + GAP_X) - GAP_X;
  const height = Math.max(...columns.map((column) => column.length)) * (HEIGHT + GAP_Y) - GAP_Y;
  const style = { width: `${width}px`, height: `${height}px` };
  return h(
    "div.graph",
    h("div", { style }, h("svg", { width, height, "aria-hidden": "true" }, edges), [...boxes.values()].map(node)),
  );
}

/** @param {Box} from @param {Box} to */
function edge(from, to) {
  const [startY, endY, bend, middle] = [from.y + HEIGHT / 2, to.y + HEIGHT / 2, to.x - GAP_X, to.x - GAP_X / 2];
  return h("path", {
    d: `M${from.x + WIDTH} ${startY}H${bend}C${middle} ${startY} ${middle} ${endY} ${to.x - 2} ${endY}m-5 -4l5 4l-5 4`,
  });
}

/** @param {Box} box */
function node({ stage, x, y }) {
  const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
  const title = stage.needs.length > 0 && `Needs ${stage.needs.join(", ")}`;
  const note = [words(stage.state), span(stage.started_at, stage.finished_at), stage.run && stage.target];
  return h(
    stage.run ? "a.stage" : "div.stage",
    { href: stage.run && `#/runs/${stage.run}`, class: toneOf(stage.state), style, title },
    h("strong", stage.name),
    h("small", note.filter(Boolean).join(" · ")),
  );
}
