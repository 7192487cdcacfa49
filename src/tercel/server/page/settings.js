// The fields of a chat request that the settings decide.

import { byId } from "./dom.js";

const seed = Math.floor(Math.random() * 2 ** 31); // one for the visit, so that "Answer again" can show the same answer

// Throws for a bad setting, under the name that it has on the page.
export function readSettings() {
  const temperature = byId("temperature").valueAsNumber;
  const maxTokens = byId("max-tokens");
  if (!(temperature >= 0 && temperature <= 2)) {
    throw new Error("“Temperature” must be a number from 0 to 2.");
  }
  if (!maxTokens.validity.valid) {
    throw new Error("“Most tokens” must be a whole number from 1 to a billion, or empty for no limit.");
  }
  return {
    seed,
    temperature,
    speculate: byId("speculate").checked,
    max_tokens: maxTokens.value ? maxTokens.valueAsNumber : null,
  };
}
