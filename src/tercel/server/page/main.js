// Connects the page's controls to what they do.

import { watchTokens } from "./alternatives.js";
import { watchServer } from "./connection.js";
import { answerLast, ask, clear, stop } from "./conversation.js";
import { byId } from "./dom.js";
import { directionOf } from "./passage.js";

const message = byId("message");

// Ignores the second click of a double click. The first click replaces the button, so it would hit another button.
function onSingleClick(element, action) {
  element.addEventListener("click", (event) => {
    if (event.detail <= 1) action();
  });
}

message.addEventListener("input", () => {
  message.dir = directionOf(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(message.value);
});
onSingleClick(byId("send"), () => ask(message.value));
onSingleClick(byId("stop"), stop);
onSingleClick(byId("again"), answerLast);
onSingleClick(byId("clear"), clear);
for (const example of byId("welcome").querySelectorAll("button")) {
  onSingleClick(example, () => ask(example.textContent));
}

watchTokens(byId("chat"));
watchServer();
