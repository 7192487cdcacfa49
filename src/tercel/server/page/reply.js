// One answer on the page: its reasoning, its text, and a line of figures.

import { offerAlternatives } from "./alternatives.js";
import { add } from "./dom.js";
import { Meter } from "./meter.js";
import { Passage } from "./passage.js";
import { TokenQueue } from "./tokens.js";

const MARKS = { length: "Cut off at the token limit", abort: "Stopped by the server" };

export class Reply {
  hasBegun = false;
  #queue = new TokenQueue();
  #meter = new Meter();
  #element;
  #reasoningBox;
  #reasoning;
  #answer;
  #figures;

  constructor(parent) {
    this.#element = add(parent, "article");
    this.#reasoningBox = add(this.#element, "details", "reasoning");
    this.#reasoningBox.open = true;
    this.#reasoningBox.hidden = true;
    add(this.#reasoningBox, "summary", "", "Reasoning");
    this.#reasoning = new Passage(add(this.#reasoningBox, "div", "tokens"));
    this.#answer = new Passage(add(this.#element, "div", "tokens reply"));
    this.#figures = add(add(this.#element, "footer"), "small", "figures", "Reading the prompt…");
  }

  get content() {
    return this.#answer.text;
  }

  // Takes in the choice of one chunk.
  add(choice) {
    const tokens = choice.logprobs?.content ?? [];
    this.hasBegun = true;
    tokens.forEach((token) => this.#queue.push(token));
    this.#write(this.#reasoning, choice.delta.reasoning_content);
    this.#write(this.#answer, choice.delta.content);
    this.#reasoningBox.hidden = !this.#reasoning.text;
    if (tokens.length) this.#figures.textContent = this.#meter.add(tokens);
    if (choice.finish_reason in MARKS) this.mark(MARKS[choice.finish_reason]);
  }

  // Says why the answer is not whole.
  mark(words) {
    add(this.#figures.parentElement, "small", "mark", words);
  }

  remove() {
    this.#element.remove();
  }

  #write(passage, text) {
    if (!text) return;
    for (const piece of this.#queue.take(text, !passage.text)) {
      const spans = passage.append(piece.text);
      if (piece.tokens.length) spans.forEach((span) => showToken(span, piece.tokens));
    }
  }
}

function showToken(span, tokens) {
  span.className = tokens.at(-1).drafted ? "drafted" : "target";
  offerAlternatives(span, tokens);
}
