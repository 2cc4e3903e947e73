// A browser opens six connections to a server, for all its tabs together. So a hidden tab holds none.

import { get } from "./api.js";

export const POLL_MS = 5000;
const CALM_MS = 1000;
const RETRY_MS = 2000;

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Calls `step` until it returns true or `life` ends. It is stopped while the tab is hidden, and tried again when it fails.
 * @param {AbortSignal} life
 * @param {(signal: AbortSignal) => Promise<boolean | void>} step
 * @param {(error: unknown) => void} onFailure
 */
export async function whileVisible(life, step, onFailure) {
  while (!life.aborted) {
    const turn = new AbortController();
    const end = () => turn.abort();
    document.addEventListener("visibilitychange", end, { signal: turn.signal });
    life.addEventListener("abort", end, { signal: turn.signal });
    try {
      if (document.hidden) await new Promise((resolve) => turn.signal.addEventListener("abort", resolve));
      else if (await step(turn.signal)) return;
    } catch (error) {
      if (turn.signal.aborted) continue;
      onFailure(error);
      await pause(RETRY_MS);
    } finally {
      end();
    }
  }
}

/**
 * Calls `onChange` at the start, after each change on the server, and when the server comes or goes.
 * @param {AbortSignal} life @param {(isConnected: boolean) => Promise<void>} onChange
 */
export function watchChanges(life, onChange) {
  /** @type {number | null} */
  let revision = null;
  const step = async (/** @type {AbortSignal} */ signal) => {
    const after = revision;
    // After a break the server may count anew, and times on the page are old.
    revision = null;
    revision = (await get("/changes", { after }, signal)).revision;
    await Promise.all([onChange(true), pause(CALM_MS)]);
  };
  whileVisible(life, step, () => onChange(false));
}
