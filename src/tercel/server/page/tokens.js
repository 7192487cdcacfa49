// Matches a reply's text to its tokens. The server sends the two separately, and the tokens also spell what the text
// leaves out: the tags around the reasoning, the blank lines beside them, and the token that ends the reply.

const STRICT_DECODER = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export class TokenQueue {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // tokens that have begun a character
  #pieces = []; // each has some `text`, and the `tokens` that spell it

  push(token) {
    const bytes = new Uint8Array(token.bytes);
    const text = this.#decoder.decode(bytes, { stream: true });
    this.#partial.push(token);
    if (!text) return;
    this.#pieces.push({ text, tokens: this.#partial });
    this.#partial = beginsCharacter(bytes) ? [token] : [];
  }

  // Cuts `text` into pieces, each with the queued tokens that spell it. A passage's first text is searched for from the
  // end of the queue, because a preceding tag such as <think> may contain the same characters.
  take(text, isFirst) {
    const spelled = this.#pieces.map((piece) => piece.text).join("");
    const start = isFirst ? spelled.lastIndexOf(text) : spelled.indexOf(text);
    if (start < 0) return [{ text, tokens: [] }];
    this.#shift(start);
    return this.#shift(text.length);
  }

  #shift(length) {
    const taken = [];
    while (length > 0) {
      const { text, tokens } = this.#pieces.shift();
      if (text.length > length) this.#pieces.unshift({ text: text.slice(length), tokens });
      taken.push({ text: text.slice(0, length), tokens });
      length -= text.length;
    }
    return taken;
  }
}

// Whether the bytes end in the first part of a character, as a space and half an emoji do.
function beginsCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(bytes, { stream: true });
  return decoder.decode() !== "";
}

// A token in quotes. One that is only part of a character shows its bytes.
export function spell(token) {
  try {
    return JSON.stringify(STRICT_DECODER.decode(new Uint8Array(token.bytes)));
  } catch {
    return `"${token.bytes.map(spellByte).join("")}"`;
  }
}

function spellByte(byte) {
  return byte < 0x80 ? JSON.stringify(String.fromCharCode(byte)).slice(1, -1) : `\\x${byte.toString(16).toUpperCase()}`;
}
