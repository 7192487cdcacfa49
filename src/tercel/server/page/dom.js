// Text from the user, the model or the server reaches the page only through `textContent`.

export function byId(id) {
  return document.getElementById(id);
}

export function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

// An empty message hides the last one.
export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}
