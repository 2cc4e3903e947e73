// A secret belongs to a project or to a target. A scope is written `project/NAME` or `target/NAME`.

/** @import { Choice } from "./fields.js" */
/** @import * as Api from "./types.js" */
import { get } from "./api.js";
import { isAdmin, mayChange, projectNames, usualProject } from "./viewer.js";

export const usualScope = () => `project/${usualProject()}`;

/** @param {string} scope */
export const scopeQuery = (scope) => Object.fromEntries([scope.split("/")]);

/** Those that the viewer may change. @returns {Promise<Choice[]>} */
export async function scopes() {
  /** @type {Api.Target[]} */
  const targets = isAdmin() ? await get("/targets") : [];
  /** @param {string} kind @param {string} name @returns {Choice} */
  const choice = (kind, name) => [`${kind.toLowerCase()}/${name}`, `${kind} ${name}`];
  return [
    ...projectNames()
      .filter(mayChange)
      .map((name) => choice("Project", name)),
    ...targets.map(({ name }) => choice("Target", name)),
  ];
}
