// The box that shows what else the model considered, for the token under the pointer or with the focus.

import { add, byId } from "./dom.js";
import { spell } from "./tokens.js";

const GAP = 6; // pixels between the box and its token, or the window's edge

const box = byId("alternatives");
const tokensOf = new WeakMap(); // from a span to the tokens that spell it
let shown = null; // the span that the box belongs to

// A passage is one stop for Tab, and the arrow keys move within it.
export function offerAlternatives(span, tokens) {
  tokensOf.set(span, tokens);
  span.tabIndex = tabStopBeside(span) ? -1 : 0;
}

export function watchTokens(chat) {
  chat.addEventListener("mouseover", ({ target }) => show(tokensOf.has(target) ? target : document.activeElement));
  chat.addEventListener("mouseleave", () => show(document.activeElement));
  chat.addEventListener("focusin", (event) => show(event.target));
  chat.addEventListener("focusout", () => show(null));
  chat.addEventListener("keydown", moveFocus);
  addEventListener("keydown", (event) => event.key === "Escape" && show(null));
  addEventListener("scroll", place, { capture: true });
  addEventListener("resize", place);
}

function tabStopBeside(span) {
  return span.closest(".tokens").querySelector("[tabindex='0']");
}

function moveFocus(event) {
  const span = event.target;
  if (!tokensOf.has(span) || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const spans = [...span.closest(".tokens").querySelectorAll("[tabindex]")];
  const here = spans.indexOf(span);
  const right = span.matches(":dir(rtl)") ? -1 : 1;
  const index = { ArrowRight: here + right, ArrowLeft: here - right, Home: 0, End: spans.length - 1 }[event.key];
  const next = spans[index];
  if (!next) return;
  event.preventDefault();
  tabStopBeside(span).tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

function show(element) {
  const span = tokensOf.has(element) ? element : null;
  if (span === shown) return;
  shown?.removeAttribute("aria-describedby");
  shown = span;
  if (span) {
    span.setAttribute("aria-describedby", box.id);
    fill(tokensOf.get(span));
  }
  place();
}

function fill(tokens) {
  const token = tokens.at(-1);
  const isChosen = (other) => String(other.bytes) === String(token.bytes);
  box.replaceChildren();
  add(box, "small", "", token.drafted ? "Drafted, and the target agreed" : "Chosen by the target");
  if (tokens.length > 1) add(box, "small", "", `The last of ${tokens.map(spell).join(" ")}`);
  for (const other of token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token]) {
    const row = add(box, "div", isChosen(other) ? "chosen" : "");
    const share = `${(100 * Math.exp(other.logprob)).toFixed(1)}%`;
    add(row, "bdi", "", spell(other));
    add(row, "span", "", share);
    row.style.setProperty("--share", share);
  }
}

// Puts the box below its token, or above it, or else beside it.
function place() {
  const token = shown?.getBoundingClientRect();
  const chat = byId("chat").getBoundingClientRect();
  box.hidden = !token || token.bottom <= Math.max(chat.top, 0) || token.top >= chat.bottom;
  if (box.hidden) return;
  const { offsetWidth: width, offsetHeight: height } = box;
  const lowest = innerHeight - height - GAP;
  const rightmost = document.documentElement.clientWidth - width - GAP;
  let left = token.left;
  const top = token.bottom + GAP <= lowest ? token.bottom + GAP : token.top - height - GAP;
  if (top < 0) left = token.right + GAP <= rightmost ? token.right + GAP : token.left - width - GAP;
  box.style.left = `${Math.max(GAP, Math.min(left, rightmost))}px`;
  box.style.top = `${Math.max(GAP, Math.min(top, lowest))}px`;
}
