// What the page's parts share.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(status) {
  $("#status").textContent = status;
}

// Wraps what a user sets off, so that its failure appears in the page.
export function reporting(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      Object.assign($("#error"), { textContent: error.message, hidden: false }).scrollIntoView({ block: "nearest" });
    }
  };
}

// A click changes what lies under the pointer, so the second of a double click must not reach that.
addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && !event.target.matches("input, textarea")) {
      event.preventDefault();
      event.stopPropagation();
    } else if (event.target.matches("dialog")) event.target.close(); // its backdrop
  },
  { capture: true },
);
