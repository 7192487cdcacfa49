// The chat's turns. Only the last one can lack an answer, and the next question then takes its place.

import { streamChat } from "./api.js";
import { askForKey } from "./connection.js";
import { add, byId, showError } from "./dom.js";
import { Passage } from "./passage.js";
import { Reply } from "./reply.js";
import { readSettings } from "./settings.js";

const TOKEN_DETAILS = { logprobs: true, top_logprobs: 5, return_spec_tokens_details: true };
const FOLLOW_PIXELS = 40; // a reader who has scrolled up by more is not scrolled back down

let turns = []; // each has its `question`, its latest `answer` or null, and its `element`
let running = null; // the `AbortController` of the open request

export function ask(question) {
  if (running || !question.trim()) return;
  if (turns.at(-1)?.answer === null) turns.pop().element.remove();
  const element = add(byId("turns"), "section", "turn");
  new Passage(add(element, "div", "user")).append(question);
  turns.push({ question, answer: null, element });
  answerLast();
}

export async function answerLast() {
  const turn = turns.at(-1);
  const message = byId("message");
  if (message.value === turn.question) message.value = "";
  turn.element.classList.remove("unanswered");
  showError("");
  setRunning(new AbortController());

  const reply = new Reply(turn.element);
  scrollToEnd();
  await stream(reply, running.signal);

  following(() => {
    if (reply.hasBegun) turn.answer = reply.content;
    else reply.remove();
    if (turn.answer === null) {
      turn.element.classList.add("unanswered");
      message.value ||= turn.question;
    }
    setRunning(null);
  });
}

export function stop() {
  running?.abort();
}

export function clear() {
  turns = [];
  byId("turns").replaceChildren();
  showError("");
  setRunning(null);
}

async function stream(reply, signal) {
  try {
    const request = { messages: messages(), ...readSettings(), ...TOKEN_DETAILS };
    for await (const choice of streamChat(request, signal)) following(() => reply.add(choice));
  } catch (error) {
    following(() => {
      reply.mark(signal.aborted ? "Stopped" : "Broke off");
      if (!signal.aborted) showError(error.message);
      if (error.status === 401) askForKey();
    });
  }
}

function messages() {
  const all = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return all.slice(0, -1);
}

function setRunning(controller) {
  running = controller;
  byId("turns").ariaBusy = String(Boolean(running));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("actions").hidden = Boolean(running) || !turns.length;
  byId("welcome").hidden = turns.length > 0;
}

// Makes a change to the chat, and keeps its end in view if it was.
function following(change) {
  const chat = byId("chat");
  const wasAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd) chat.scrollTop = chat.scrollHeight;
}

function scrollToEnd() {
  byId("chat").scrollTop = byId("chat").scrollHeight;
  document.querySelector("main").scrollIntoView({ block: "nearest" });
}
