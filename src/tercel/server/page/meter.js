// An answer's speed and acceptance, from the arrival of its chunks. Each chunk is one pass of the target.

import { showRates } from "./plots.js";

const RECENT_PASSES = 8;

export class Meter {
  #totals = []; // the running totals after each pass

  // Takes in one chunk's tokens, and returns the answer's figures in words.
  add(tokens) {
    const before = this.#totals.at(-1) ?? { tokens: 0, drafted: 0, passes: 0 };
    const now = {
      seconds: performance.now() / 1000,
      tokens: before.tokens + tokens.length,
      drafted: before.drafted + tokens.filter((token) => token.drafted).length,
      passes: before.passes + 1,
    };
    this.#totals.push(now);

    const words = `${now.tokens} ${now.tokens === 1 ? "token" : "tokens"}, ${now.drafted} drafted`;
    const first = this.#totals[0]; // rates leave out the first token, which waits for the prefill
    const whole = ratesBetween(first, now);
    const recent = ratesBetween(this.#totals.at(-1 - RECENT_PASSES) ?? first, now);
    if (!Number.isFinite(recent.speed)) return words;
    showRates(whole, recent);
    return `${words}, ${whole.speed.toFixed(1)} a second`;
  }
}

function ratesBetween(start, end) {
  const tokens = end.tokens - start.tokens;
  return { speed: tokens / (end.seconds - start.seconds), acceptance: tokens / (end.passes - start.passes) };
}
