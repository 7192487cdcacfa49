// Text in which each line runs in the direction of most of its words.

import { add } from "./dom.js";

const WORD = /\p{L}[\p{L}\p{M}]*/gu;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

// The browser's own `auto` goes by the first letter, which is wrong for Hebrew that starts with a Latin name.
export function directionOf(text) {
  if (!RIGHT_TO_LEFT.test(text)) return "ltr";
  const words = text.match(WORD) ?? [];
  const lead = 2 * words.filter((word) => RIGHT_TO_LEFT.test(word)).length - words.length;
  if (lead === 0) return "auto";
  return lead > 0 ? "rtl" : "ltr";
}

export class Passage {
  text = "";
  #element;
  #line = null; // the last one, unless it has ended

  constructor(element) {
    this.#element = element;
  }

  // Returns the new spans: one for each line that the text reaches into.
  append(text) {
    this.text += text;
    return text.split(/(?<=\n)/).map((part) => this.#appendToLine(part));
  }

  #appendToLine(part) {
    const line = this.#line ?? add(this.#element, "div", "line");
    const span = add(line, "span", "", part);
    line.dir = directionOf(line.textContent);
    this.#line = part.endsWith("\n") ? null : line;
    return span;
  }
}
